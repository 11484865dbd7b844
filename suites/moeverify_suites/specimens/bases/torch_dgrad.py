"""dgrad in PyTorch, one expert at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids


def route_in_fp32(rows: Tensor, gates: Tensor, weight: Tensor) -> Tensor:
    return rows.float() @ weight.float() * gates


def summed_in_fp32(by_slot: Tensor, dtype: torch.dtype) -> Tensor:
    return by_slot.sum(1).to(dtype)


@dataclass
class TorchDgrad:
    groups: Callable[[Tensor, int], Groups] = groups_of_ids
    allocate: Callable[..., Tensor] = Tensor.new_zeros
    matrix: Callable[[Tensor, int], Tensor] = lambda weight, expert: weight[expert]
    route: Callable[[Tensor, Tensor, Tensor], Tensor] = route_in_fp32
    combine: Callable[[Tensor, torch.dtype], Tensor] = summed_in_fp32

    def __call__(
        self,
        grad: Tensor,
        weight: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        grad_per_route: bool = False,
        input_per_route: bool = False,
    ) -> Tensor:
        by_slot = self.allocate(grad, (*topk_ids.shape, weight.shape[2]), dtype=torch.float32)
        by_route, gates = by_slot.flatten(0, 1), topk_weights.reshape(-1, 1)
        for expert, routes in self.groups(topk_ids, len(weight)):
            rows = grad[routes if grad_per_route else routes // topk_ids.shape[1]]
            by_route[routes] = self.route(rows, gates[routes], self.matrix(weight, expert)).float()
        return by_route.to(grad.dtype) if input_per_route else self.combine(by_slot, grad.dtype)
