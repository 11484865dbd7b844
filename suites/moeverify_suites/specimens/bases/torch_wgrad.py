"""wgrad in PyTorch, one expert at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids

# Rows of dW per product, which keeps the fp32 temporaries small.
_BAND = 1024


def gated_in_fp32(rows: Tensor, gates: Tensor) -> Tensor:
    return rows.float() * gates


def product_in_fp32(gated: Tensor, input: Tensor) -> Tensor:
    return gated.float().T @ input.float()


@dataclass
class TorchWgrad:
    groups: Callable[[Tensor, int], Groups] = groups_of_ids
    allocate: Callable[[Tensor, tuple[int, ...]], Tensor] = Tensor.new_zeros
    flat_gates: Callable[[Tensor], Tensor] = Tensor.flatten
    gather: Callable[[Tensor, Tensor], Tensor] = lambda operand, rows: operand[rows]
    gate: Callable[[Tensor, Tensor], Tensor] = gated_in_fp32
    product: Callable[[Tensor, Tensor], Tensor] = product_in_fp32
    narrow: Callable[[Tensor, torch.dtype], Tensor] = lambda total, dtype: total.to(dtype)
    # Whether rows under a zero gate are left out, so that they may hold NaN.
    skips_zero_gates: bool = False

    def __call__(
        self,
        grad: Tensor,
        input: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        weight_shape: tuple[int, int, int],
        grad_per_route: bool = False,
        input_per_route: bool = False,
    ) -> Tensor:
        if self.skips_zero_gates:
            topk_ids = topk_ids.masked_fill(topk_weights == 0, -1)
        dw, gates = self.allocate(grad, weight_shape), self.flat_gates(topk_weights)
        for expert, routes in self.groups(topk_ids, weight_shape[0]):
            tokens = routes // topk_ids.shape[1]
            grad_rows = self.gather(grad, routes if grad_per_route else tokens)
            input_rows = self.gather(input, routes if input_per_route else tokens)
            for band, destination in zip(grad_rows.split(_BAND, dim=1), dw[expert].split(_BAND), strict=True):
                total = self.product(self.gate(band, gates[routes, None]), input_rows)
                destination.copy_(self.narrow(total, dw.dtype))
        return dw
