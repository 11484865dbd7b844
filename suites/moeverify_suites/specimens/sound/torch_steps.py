"""Sound kernels in PyTorch for the routing layouts, quantisation and the whole layer."""

from torch import Tensor

import moeverify
from moeverify_suites.specimens.bases.torch_layer import TorchLayer
from moeverify_suites.specimens.bases.torch_layouts import TorchAlign, TorchSort
from moeverify_suites.specimens.bases.torch_quantize import TorchQuantize
from moeverify_suites.specimens.bases.torch_stage1 import TorchStage1
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2

_ANY_IDS = ["large_ids", "duplicate_ids"]

align_in_descending_order = moeverify.kernel(accepts=_ANY_IDS)(TorchAlign(order=lambda routes: routes.flip(0)))
sort_with_unwritten_tails = moeverify.kernel(accepts=["large_ids"])(TorchSort())
quantize_by_casting = TorchQuantize()
moe_with_bf16_between_stages = moeverify.kernel(accepts=_ANY_IDS)(
    TorchLayer(
        stage1=TorchStage1(before_mx=Tensor.bfloat16),
        stage2=TorchStage2(route=lambda products, gates, bias: ((products + bias) * gates).bfloat16()),
    )
)
