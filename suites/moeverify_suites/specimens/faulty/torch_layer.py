"""PyTorch layers with one faulty step, or with steps that disagree."""

from functools import partial

from moeverify_references import ScaleRule, encode
from moeverify_references.formats import FORMAT_OF_DTYPE
from moeverify_references.mx import scale_codes
from moeverify_suites.specimens.bases.roundings import toward_zero
from moeverify_suites.specimens.bases.torch_layer import TorchLayer
from moeverify_suites.specimens.bases.torch_quantize import TorchQuantize
from moeverify_suites.specimens.bases.torch_stage1 import TorchStage1
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2

_TRUNCATING = TorchQuantize(
    to_fp8=lambda scaled, dtype: encode(toward_zero(scaled, FORMAT_OF_DTYPE[dtype]), FORMAT_OF_DTYPE[dtype])
)

moe_truncates_its_input = TorchLayer(quantize=_TRUNCATING)
moe_swaps_gate_and_up = TorchLayer(stage1=TorchStage1(gate_and_up=lambda z: z.chunk(2, dim=1)[::-1]))
moe_gates_in_both_stages = TorchLayer(always_gates_stage2=True)
moe_sums_unwritten_padding = TorchLayer(tells_stage2_the_padding=False)
moe_rounds_scales_down_between_stages = TorchLayer(
    stage1=TorchStage1(scale_rule=partial(scale_codes, rule=ScaleRule.ROUND_DOWN)), hands_back_intermediates=True
)
moe_adds_bias_outside_gate = TorchLayer(
    stage2=TorchStage2(route=lambda products, gates, bias: products * gates + bias), hands_back_intermediates=True
)
