"""Adapters for scattermoe, which is imported at the first call. Its weights are [E, K, N], so they go transposed."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import declared

_declared = partial(declared, operand_formats=[("bf16", "bf16")], index_dtype="int64", needs_all_routes=True)


def _ops() -> Any:
    return import_module("scattermoe.kernels.ops")


@_declared("gemm")
def scatter2scatter(
    a: Tensor, w: Tensor, row_experts: Tensor, gather_index: Tensor, top_k: int, bias: Tensor | None
) -> Tensor:
    """It gathers its rows, and returns them sorted."""
    y: Tensor = _ops().scatter2scatter(a, w.mT, row_experts, gather_index, top_k, bias, y_grouped=True)
    return y


@_declared("dgrad", sorted_operands=["grad"], pinned={"input_per_route": True})
def scatter2scatter_dgrad(
    grad: Tensor, weight: Tensor, row_experts: Tensor, gather_index: Tensor, scatter_index: Tensor
) -> Tensor:
    """It takes sorted rows, and scatters the result by `gather_index`."""
    dx: Tensor = _ops().scatter2scatter(grad, weight, row_experts, gather_index, 1, x_grouped=True)
    return dx


@_declared("wgrad")
def group_bwd_w(grad: Tensor, input: Tensor, group_ends: Tensor) -> Tensor:
    dw: Tensor = _ops().group_bwd_W(grad, input, group_ends, len(group_ends))[0]
    return dw.mT


# It sums each tile's rows in the operands' dtype.
@_declared("wgrad", pinned={"bias_grad": True}, accumulate="output")
def group_bwd_w_with_bias(grad: Tensor, input: Tensor, group_ends: Tensor) -> tuple[Tensor, Tensor]:
    dw, db = _ops().group_bwd_W(grad, input, group_ends, len(group_ends), has_bias=True)
    return dw.mT, db


@_declared("backward")
def glu_mlp(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    row_experts: Tensor,
    gather_index: Tensor,
    scatter_index: Tensor,
    group_ends: Tensor,
) -> Tensor:
    """Two calls of `parallel_linear`, as its GLUMLP makes them."""
    linear = import_module("scattermoe.parallel_experts").parallel_linear
    routing = (row_experts, gather_index, group_ends)
    gate, up = linear(x, w1.mT, topk_weights.shape[1], *routing, grouped_out=True).chunk(2, -1)
    h = torch.nn.functional.silu(gate) * up
    out: Tensor = linear(h, w2.mT, 1, *routing, gates=topk_weights.to(x.dtype), grouped_in=True)
    return out
