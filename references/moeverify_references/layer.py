"""The whole layer, from unquantised input."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeverify_references.activations import Activation
from moeverify_references.formats import E2M1, FORMAT_OF_DTYPE
from moeverify_references.mx import BLOCK, dequantize, quantize
from moeverify_references.routing import routes_by_expert


def moe(
    x: Tensor,
    w1: Tensor,
    w1_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    doweight_stage1: bool = False,
    inter_dim_pad: int = 0,
    fp8_dtype: torch.dtype | None = torch.float8_e4m3fn,
) -> Tensor:
    """out = stage2(MXFP8(stage1(MXFP8(x)))), as float64 [T, D]. With `fp8_dtype` None, no activation is quantised."""
    if inter_dim_pad % BLOCK:
        raise ValueError(f"the padding must be a multiple of {BLOCK}, not {inter_dim_pad}")
    width = w1.shape[1] // 2 - inter_dim_pad

    def weights(expert: int) -> tuple[Tensor, Tensor]:
        return dequantize(w1[expert], w1_scale[expert], E2M1), dequantize(w2[expert], w2_scale[expert], E2M1)[:, :width]

    def stored(values: Tensor) -> Tensor:
        if fp8_dtype is None:
            return values
        return dequantize(*quantize(values, FORMAT_OF_DTYPE[fp8_dtype]), FORMAT_OF_DTYPE[fp8_dtype])

    activate, shape = Activation(activation, swiglu_limit, situ_beta, situ_linear_beta), (len(w1), w2.shape[1])
    return layer(x, weights, shape, topk_ids, topk_weights, activate, (bias1, bias2), doweight_stage1, stored)


def layer(
    x: Tensor,
    weights: Callable[[int], tuple[Tensor, Tensor]],
    shape: tuple[int, int],
    topk_ids: Tensor,
    topk_weights: Tensor,
    activate: Activation,
    biases: tuple[Tensor | None, Tensor | None],
    doweight_stage1: bool,
    stored: Callable[[Tensor], Tensor],
) -> Tensor:
    """For any formats. `shape` is (E, D).

    `weights` gives an expert's in float64, W2 without its padding. `stored` gives what activations are quantised to.
    """
    out = x.new_zeros((len(x), shape[1]), dtype=torch.float64)
    for expert, routes in routes_by_expert(topk_ids, shape[0]):
        tokens, gates = routes // topk_ids.shape[1], topk_weights.flatten()[routes, None]
        (w1, w2), (bias1, bias2) = weights(expert), biases
        z = stored(x[tokens].double()) @ w1.T
        if doweight_stage1:
            z = z * gates
        if bias1 is not None:
            z = z + bias1[expert]
        g, u = (half[:, : w2.shape[1]] for half in z.chunk(2, dim=1))
        y = stored(activate(g, u)) @ w2.T
        if bias2 is not None:
            y = y + bias2[expert]
        out.index_add_(0, tokens, y if doweight_stage1 else y * gates)
    return out
