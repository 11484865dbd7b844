"""Sound PyTorch dgrad kernels, at the two ends of what the default numerics permit."""

import torch
from torch import Tensor

import moeverify
from moeverify_suites.specimens.bases.groups import groups_of_ids, unpacked
from moeverify_suites.specimens.bases.torch_dgrad import TorchDgrad

_STEP = 16


@moeverify.kernel(accepts=["large_ids", "duplicate_ids", "nan_under_zero_gate"])
def dgrad_one_accumulator_per_token(
    grad: Tensor,
    weight: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    grad_per_route: bool = False,
    input_per_route: bool = False,
) -> Tensor:
    top_k, gates = topk_ids.shape[1], topk_weights.reshape(-1, 1)
    total = gates.new_zeros((topk_ids.numel() if input_per_route else len(topk_ids), weight.shape[2]))
    for expert, routes in groups_of_ids(topk_ids.masked_fill(topk_weights == 0, -1), len(weight)):
        gated = grad[routes if grad_per_route else routes // top_k] * gates[routes]
        for left, right in zip(gated.split(_STEP, 1), weight[expert].split(_STEP), strict=True):
            total.index_add_(0, routes if input_per_route else routes // top_k, left @ right.float())
    return total.to(grad.dtype)


def _rounded_at_every_step(rows: Tensor, gates: Tensor, weight: Tensor) -> Tensor:
    return torch.mm((rows * gates.to(rows.dtype)).float(), weight.float()).to(rows.dtype)


def dgrad_rounds_gate_grad_and_routes(
    grad: Tensor,
    weight: Tensor,
    sorted_ids: Tensor,
    sorted_weights: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    block_size_m: int,
    top_k: int,
    grad_per_route: bool = False,
    input_per_route: bool = False,
) -> Tensor:
    routing = unpacked(sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids, block_size_m, top_k)
    kernel = TorchDgrad(
        route=_rounded_at_every_step, allocate=Tensor.new_empty if input_per_route else Tensor.new_zeros
    )
    return kernel(grad, weight, *routing, grad_per_route, input_per_route)
