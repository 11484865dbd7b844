"""What the two stages share in PyTorch: one expert's MXFP8 rows times its MXFP4 weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_references import E2M1, dequantize
from moeverify_references.formats import FORMAT_OF_DTYPE, FloatFormat
from moeverify_references.mx import BLOCK
from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids


def decoded(codes: Tensor, scales: Tensor, fmt: FloatFormat) -> Tensor:
    return dequantize(codes, scales, fmt).float()


@dataclass
class TorchProducts:
    groups: Callable[[Tensor, int], Groups] = groups_of_ids
    # From all the weights or their scales, those of one expert.
    of_expert: Callable[[Tensor, int], Tensor] = lambda tensor, expert: tensor[expert]
    decode_a: Callable[[Tensor, Tensor, FloatFormat], Tensor] = decoded
    decode_w: Callable[[Tensor, Tensor, FloatFormat], Tensor] = decoded
    product: Callable[[Tensor, Tensor], Tensor] = lambda a, w: a @ w.T

    def activations(self, a: Tensor, a_scale: Tensor, rows: tuple[Tensor, ...], depth: int) -> Tensor:
        codes, scales = a.view(torch.uint8)[..., :depth][rows], a_scale[..., : depth // BLOCK][rows]
        return self.decode_a(codes, scales, FORMAT_OF_DTYPE[a.dtype])

    def weights(self, w: Tensor, w_scale: Tensor, expert: int, depth: int) -> Tensor:
        codes, scales = self.of_expert(w, expert), self.of_expert(w_scale, expert)
        return self.decode_w(codes[:, : depth // 2], scales[:, : depth // BLOCK], E2M1)
