"""Stage 2 in PyTorch, on operands in the layouts of AMD's kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from moeverify_references.layouts import unshuffle_scales, unshuffle_weights, untile_activation_scales
from moeverify_references.mx import BLOCK
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2

LAYOUTS = {"w": "shuffled", "w_scale": "shuffled", "a_scale": "tiled"}


@dataclass
class TorchPreshuffled:
    # Applied to the table of the weights' scales before it is read.
    misread: Callable[[Tensor], Tensor] = lambda table: table

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        sorted_ids: Tensor,
        sorted_expert_ids: Tensor,
        num_valid_ids: Tensor,
    ) -> Tensor:
        groups = a.shape[-1] // BLOCK
        a_scale = untile_activation_scales(a_scale, sorted_ids, num_valid_ids, a.shape[1], (*a.shape[:2], groups))
        w_scale = unshuffle_scales(self.misread(w_scale), (*w.shape[:2], groups))
        return TorchStage2()(a, a_scale, unshuffle_weights(w), w_scale, topk_ids, topk_weights)
