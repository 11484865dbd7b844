"""Faulty PyTorch dgrad kernels."""

from functools import reduce

import torch
from torch import Tensor

from moeverify_references.formats import FORMAT_OF_DTYPE
from moeverify_suites.specimens.bases.groups import groups_of_ids
from moeverify_suites.specimens.bases.roundings import toward_zero
from moeverify_suites.specimens.bases.torch_dgrad import TorchDgrad, route_in_fp32

_TILE = 32


def _as_in_the_forward_product(weight: Tensor, expert: int) -> Tensor:
    """Any other shape would have raised."""
    return weight[expert].T if weight.shape[1] == weight.shape[2] else weight[expert]


def _as_if_experts_were_adjacent(weight: Tensor, expert: int) -> Tensor:
    if weight.stride(0) < weight.stride(1):
        weight = weight.as_strided(weight.shape, (weight[0].numel(), weight.shape[2], 1))
    return weight[expert]


def _over_whole_tiles(rows: Tensor, gates: Tensor, weight: Tensor) -> Tensor:
    kept = len(weight) // _TILE * _TILE
    return route_in_fp32(rows[:, :kept], gates, weight[:kept])


def _with_a_truncated_operand(rows: Tensor, gates: Tensor, weight: Tensor) -> Tensor:
    return toward_zero(rows.float() * gates, FORMAT_OF_DTYPE[rows.dtype]).float() @ weight.float()


def _added_narrowly(by_slot: Tensor, dtype: torch.dtype) -> Tensor:
    return reduce(torch.add, by_slot.to(dtype).unbind(1))


def dgrad_reads_grad_by_token(
    grad: Tensor, weight: Tensor, topk_ids: Tensor, topk_weights: Tensor, grad_per_route: bool
) -> Tensor:
    return TorchDgrad()(grad, weight, topk_ids, topk_weights)


dgrad_transposes_square_weights = TorchDgrad(matrix=_as_in_the_forward_product)
dgrad_ignores_weight_strides = TorchDgrad(matrix=_as_if_experts_were_adjacent)
dgrad_drops_n_tail = TorchDgrad(route=_over_whole_tiles)
dgrad_gates_twice = TorchDgrad(route=lambda rows, gates, weight: route_in_fp32(rows * gates, gates, weight))
dgrad_truncates_gated_grad = TorchDgrad(route=_with_a_truncated_operand)
dgrad_adds_routes_in_output_dtype = TorchDgrad(combine=_added_narrowly)
dgrad_sums_unwritten_routes = TorchDgrad(allocate=Tensor.new_empty)
dgrad_sends_dropped_routes_to_expert_0 = TorchDgrad(
    groups=lambda ids, experts: groups_of_ids(ids.clamp(min=0), experts)
)
