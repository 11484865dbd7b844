"""A whole unquantised layer, with its backward pass."""

import torch
from torch import Tensor

from moeverify_references.activations import Activation
from moeverify_references.routing import routes_by_expert


def backward(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    grad: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "silu",
    swiglu_limit: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(out, dx, dW1, dW2, the gates' gradient) in float64, where `grad` is the gradient of `out`."""
    out, dx, dw1, dw2, dgates = (
        torch.zeros(like.shape, dtype=torch.float64, device=x.device) for like in (x, x, w1, w2, topk_weights)
    )
    activate = Activation(activation, swiglu_limit)
    for expert, routes in routes_by_expert(topk_ids, len(w1)):
        tokens, gates = routes // topk_ids.shape[1], topk_weights.flatten()[routes, None].double()
        rows, first, second, dout = (tensor.double() for tensor in (x[tokens], w1[expert], w2[expert], grad[tokens]))
        g, u = (rows @ first.T).chunk(2, 1)
        h = activate(g, u)
        y, dh = h @ second.T, gates * dout @ second
        slopes = activate.gate_slope(g) * activate.up(u), activate.ramp(g) * activate.switch(g) * activate.up_slope(u)
        dz = torch.cat([dh * slope for slope in slopes], 1)
        out.index_add_(0, tokens, gates * y)
        dx.index_add_(0, tokens, dz @ first)
        dw1[expert], dw2[expert] = dz.T @ rows, (gates * dout).T @ h
        dgates.view(-1)[routes] = (dout * y).sum(1)
    return out, dx, dw1, dw2, dgates
