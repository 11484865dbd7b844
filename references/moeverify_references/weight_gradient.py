"""The gating-weighted weight gradient."""

import torch
from torch import Tensor

from moeverify_references.routing import routes_by_expert


def wgrad(
    grad: Tensor,
    input: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    topk_weights: Tensor | None = None,
    grad_per_route: bool = False,
    input_per_route: bool = False,
) -> Tensor:
    """dW[e] = sum over the routes r of e of gate[r] * outer(grad[r], input[r]), as float64 [E, N, K]."""
    dw = grad.new_zeros((num_experts, grad.shape[1], input.shape[1]), dtype=torch.float64)
    gates = (torch.ones_like(topk_ids) if topk_weights is None else topk_weights).double().reshape(-1, 1)
    for expert, routes in routes_by_expert(topk_ids, num_experts):
        tokens = routes // topk_ids.shape[1]
        grad_rows = grad[routes if grad_per_route else tokens].double()
        input_rows = input[routes if input_per_route else tokens].double()
        dw[expert] = (gates[routes] * grad_rows).T @ input_rows
    return dw
