"""The two A8W4 stages: MXFP8 activations against MXFP4 weights, in logical order."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moeverify_references.activations import Activation
from moeverify_references.formats import E2M1, FORMAT_OF_DTYPE
from moeverify_references.mx import BLOCK, dequantize
from moeverify_references.routing import routes_by_expert


def stage1(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
    bias: Tensor | None = None,
    doweight: bool = False,
    inter_dim_pad: int = 0,
) -> Tensor:
    """h[t, j] = act(gate * (W[e] a[t]) + bias[e]), as float64 [T, top_k, I].

    Dropped routes and padded columns are zero. `quantize` turns the result into MXFP8.
    """
    activate = Activation(activation, swiglu_limit, situ_beta, situ_linear_beta)
    inter_dim = w.shape[1] // 2
    h = a.new_zeros((topk_ids.numel(), inter_dim), dtype=torch.float64)
    for expert, routes, rows, weight in expert_operands(a, a_scale, w, w_scale, topk_ids):
        z = rows @ weight.T
        if doweight:
            z = z * topk_weights.flatten()[routes, None]
        if bias is not None:
            z = z + bias[expert]
        h[routes] = activate(z[:, :inter_dim], z[:, inter_dim:])
    h[:, inter_dim - inter_dim_pad :] = 0
    return h.reshape(*topk_ids.shape, inter_dim)


def stage2(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    bias: Tensor | None = None,
    doweight: bool = True,
    inter_dim_pad: int = 0,
) -> Tensor:
    """out[t] = sum over j of gate * (W[e] a[t, j] + bias[e]), as float64 [T, D]."""
    tokens, top_k = topk_ids.shape
    out = a.new_zeros((tokens, w.shape[1]), dtype=torch.float64)
    for routes, y in _gated_routes(a, a_scale, w, w_scale, topk_ids, topk_weights, bias, doweight, inter_dim_pad):
        out.index_add_(0, routes // top_k, y)
    return out


def stage2_routes(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    bias: Tensor | None = None,
    doweight: bool = True,
    inter_dim_pad: int = 0,
) -> Tensor:
    """The terms of stage 2's sum, as float64 [T, top_k, D]. `route_out` has the ways to store and add them."""
    out = a.new_zeros((topk_ids.numel(), w.shape[1]), dtype=torch.float64)
    for routes, y in _gated_routes(a, a_scale, w, w_scale, topk_ids, topk_weights, bias, doweight, inter_dim_pad):
        out[routes] = y
    return out.reshape(*topk_ids.shape, w.shape[1])


def _gated_routes(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    bias: Tensor | None,
    doweight: bool,
    inter_dim_pad: int,
) -> Iterator[tuple[Tensor, Tensor]]:
    for expert, routes, rows, weight in expert_operands(a, a_scale, w, w_scale, topk_ids, inter_dim_pad):
        y = rows @ weight.T
        if bias is not None:
            y = y + bias[expert]
        yield routes, y * topk_weights.flatten()[routes, None] if doweight else y


def expert_operands(
    a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, topk_ids: Tensor, k_pad: int = 0
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """For each expert with routes: (expert, flat route ids, activations [R, K], weights [N, K]).

    `a` has a row per token, [T, K], or per route, [T, top_k, K]. Its last `k_pad` columns are not read.
    """
    if k_pad % BLOCK:
        raise ValueError(f"the padding must be a multiple of {BLOCK}, not {k_pad}")
    depth = a.shape[-1] - k_pad
    routes_per_row = topk_ids.shape[1] if a.dim() == 2 else 1
    codes = a.view(torch.uint8)[..., :depth].flatten(0, -2)
    scales = a_scale[..., : depth // BLOCK].flatten(0, -2)
    for expert, routes in routes_by_expert(topk_ids, len(w)):
        rows = routes // routes_per_row
        activations = dequantize(codes[rows], scales[rows], FORMAT_OF_DTYPE[a.dtype])
        weight = dequantize(w[expert, :, : depth // 2], w_scale[expert, :, : depth // BLOCK], E2M1)
        yield expert, routes, activations, weight
