"""The whole layer in PyTorch, from its three steps."""

from dataclasses import dataclass, field

from torch import Tensor

from moeverify_suites.specimens.bases.torch_quantize import TorchQuantize
from moeverify_suites.specimens.bases.torch_stage1 import TorchStage1
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2


@dataclass
class TorchLayer:
    quantize: TorchQuantize = field(default_factory=TorchQuantize)
    stage1: TorchStage1 = field(default_factory=TorchStage1)
    stage2: TorchStage2 = field(default_factory=TorchStage2)
    hands_back_intermediates: bool = False
    always_gates_stage2: bool = False
    tells_stage2_the_padding: bool = True

    def __call__(
        self,
        x: Tensor,
        w1: Tensor,
        w1_scale: Tensor,
        w2: Tensor,
        w2_scale: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        fnuz: bool,
        activation: str = "silu",
        swiglu_limit: float | None = None,
        situ_beta: float = 4.0,
        situ_linear_beta: float = 25.0,
        bias1: Tensor | None = None,
        bias2: Tensor | None = None,
        doweight_stage1: bool = False,
        inter_dim_pad: int = 0,
    ) -> Tensor | tuple[Tensor, ...]:
        options = (activation, swiglu_limit, situ_beta, situ_linear_beta, bias1, doweight_stage1, inter_dim_pad)
        a, a_scale = self.quantize(x, fnuz=fnuz)
        h, h_scale = self.stage1(a, a_scale, w1, w1_scale, topk_ids, topk_weights, *options)
        doweight, pad = self.always_gates_stage2 or not doweight_stage1, inter_dim_pad * self.tells_stage2_the_padding
        out = self.stage2(h, h_scale, w2, w2_scale, topk_ids, topk_weights, bias2, doweight, pad)
        return (out, a, a_scale, h, h_scale) if self.hands_back_intermediates else out
