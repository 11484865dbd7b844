"""The sum over each token's routes, and its gradient for the gates."""

from torch import Tensor


def reduce(route_out: Tensor, topk_ids: Tensor, num_experts: int, topk_weights: Tensor | None = None) -> Tensor:
    """out[t] = sum over the live routes s of gate[t, s] * route_out[t, s], as float64 [T, D]."""
    rows = _of_live_routes(route_out, topk_ids, num_experts)
    return (rows if topk_weights is None else rows * topk_weights[..., None]).sum(1)


def gate_grad(grad: Tensor, route_out: Tensor, topk_ids: Tensor, num_experts: int) -> Tensor:
    """The dot product of grad[t] and route_out[t, s], as float64 [T, top_k]. A dropped route gives zero."""
    return (_of_live_routes(route_out, topk_ids, num_experts) * grad[:, None]).sum(2)


def _of_live_routes(route_out: Tensor, topk_ids: Tensor, num_experts: int) -> Tensor:
    return route_out.double().masked_fill(((topk_ids < 0) | (topk_ids >= num_experts))[..., None], 0)
