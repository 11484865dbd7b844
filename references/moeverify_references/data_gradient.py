"""The gating-weighted data gradient."""

import torch
from torch import Tensor

from moeverify_references.routing import routes_by_expert


def dgrad(
    grad: Tensor,
    weight: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None = None,
    grad_per_route: bool = False,
    input_per_route: bool = False,
) -> Tensor:
    """dX[t] = sum over the routes r of t of gate[r] * grad[r] @ W[e(r)], as float64 [T, K].

    With `input_per_route` nothing is summed: dX is [T * top_k, K], with zeros for dropped routes.
    """
    dx = grad.new_zeros((topk_ids.numel() if input_per_route else len(topk_ids), weight.shape[2]), dtype=torch.float64)
    gates = (torch.ones_like(topk_ids) if topk_weights is None else topk_weights).double().reshape(-1, 1)
    for expert, routes in routes_by_expert(topk_ids, len(weight)):
        tokens = routes // topk_ids.shape[1]
        grad_rows = grad[routes if grad_per_route else tokens].double()
        dx.index_add_(0, routes if input_per_route else tokens, gates[routes] * grad_rows @ weight[expert].double())
    return dx
