"""wgrad in Triton. A program sums one tile of dW over one span of sorted rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_suites.specimens.bases.jit import jit_unspecialised


def span_per_block(block_experts: Tensor, total: Tensor, block: int, num_experts: int) -> Tensor:
    """Rows of (expert or -1, first sorted row, the row after the last). Nothing waits for the device."""
    first = torch.arange(len(block_experts), device=total.device) * block
    used = first < total
    return torch.stack((torch.where(used, block_experts, -1), first, first + block * used), dim=1)


def span_per_expert(block_experts: Tensor, total: Tensor, block: int, num_experts: int) -> Tensor:
    owners, first, end = span_per_block(block_experts, total, block, num_experts).unbind(1)
    # Slot 0 takes the blocks of no expert.
    nothing = first.new_zeros(num_experts + 1)
    first = nothing.scatter_reduce(0, owners + 1, first, "amin", include_self=False)
    end = nothing.scatter_reduce(0, owners + 1, end, "amax")
    return torch.stack((torch.arange(num_experts, device=total.device), first[1:], end[1:]), dim=1)


@jit_unspecialised
def wgrad_tiles(
    dw: tl.tensor,
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    input: tl.tensor,
    input_row_stride: tl.tensor,
    input_column_stride: tl.tensor,
    gates: tl.tensor,
    sorted_token_ids: tl.tensor,
    spans: tl.tensor,
    routes: tl.tensor,
    routes_per_grad_row: tl.tensor,
    routes_per_input_row: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ATOMIC: tl.constexpr,
    BLOCK_N: tl.constexpr = 64,
    BLOCK_K: tl.constexpr = 64,
    ROWS: tl.constexpr = 64,
    ROUNDS_GATE: tl.constexpr = False,
    FAULT: tl.constexpr = "",
) -> None:
    tiles_n, tiles_k = (N + BLOCK_N - 1) // BLOCK_N, (K + BLOCK_K - 1) // BLOCK_K
    span, tile = tl.program_id(0) // (tiles_n * tiles_k), tl.program_id(0) % (tiles_n * tiles_k)
    expert = tl.load(spans + 3 * span)
    if FAULT == "assumes an expert":
        tl.assume(expert >= 0)
    if expert < 0:
        return
    # For AMD, Triton 3.8 miscompiles a pipelined loop whose bounds have 64 bits.
    first, end = tl.load(spans + 3 * span + 1).to(tl.int32), tl.load(spans + 3 * span + 2).to(tl.int32)
    tile_n, tile_k = _grouped_walk(tile, tiles_n, tiles_k, FAULT)
    n = (tile_n * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    k = (tile_k * BLOCK_K + tl.arange(0, BLOCK_K)).to(tl.int64)
    n_inside, k_inside = n < N, k < K
    grad_columns = grad + n * grad_column_stride
    input_columns = input + (k if FAULT == "unit column stride" else k * input_column_stride)

    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in range(first, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        in_span = rows < (start + ROWS if FAULT == "whole row tiles" else end)
        route = tl.load(sorted_token_ids + rows, in_span, 0)
        real = in_span & (route != routes if FAULT == "one sentinel" else route < routes)
        gate = tl.load(gates + route, real, 0.0)
        if ROUNDS_GATE:
            gate = gate.to(grad.dtype.element_ty).to(tl.float32)
        loaded = in_span if FAULT == "loads padding" else real
        left = _gathered(grad_columns, n_inside, route // routes_per_grad_row, loaded, grad_row_stride, "")
        right = _gathered(input_columns, k_inside, route // routes_per_input_row, real, input_row_stride, FAULT)
        total = tl.dot(tl.trans((left.to(tl.float32) * gate[:, None]).to(left.dtype)), right, total)

    offsets = (expert * N + n[:, None]) * K + k[None, :]
    if FAULT == "32-bit output offsets":
        offsets = offsets.to(tl.int32)
    inside = n_inside[:, None] & k_inside[None, :]
    if FAULT == "skips empty experts":
        inside = inside & (first < end)
    if FAULT == "one row too many":
        inside = ((n < N) | ((n == N) & (end > first)))[:, None] & k_inside[None, :]
    if FAULT == "plain read-modify-write":
        tl.store(dw + offsets, tl.load(dw + offsets, inside) + total, inside)
    elif ATOMIC:
        tl.atomic_add(dw + offsets, total.to(dw.dtype.element_ty), inside, sem="relaxed")
    else:
        tl.store(dw + offsets, total.to(dw.dtype.element_ty), inside)


@triton.jit
def _grouped_walk(
    tile: tl.tensor, tiles_n: tl.tensor, tiles_k: tl.tensor, FAULT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles are visited in groups of 8 along N, of which the last may be short."""
    group_start, within = tile // (8 * tiles_k) * 8, tile % (8 * tiles_k)
    height = tl.minimum(tiles_n if FAULT == "full last group" else tiles_n - group_start, 8)
    return group_start + within % height, within // height


@triton.jit
def _gathered(
    columns: tl.tensor,
    column_mask: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    stride: tl.tensor,
    FAULT: tl.constexpr,
) -> tl.tensor:
    offsets = rows * stride if FAULT == "32-bit row offsets" else rows.to(tl.int64) * stride
    return tl.load(columns[None, :] + offsets[:, None], row_mask[:, None] & column_mask[None, :], 0.0)


@dataclass
class TritonWgrad:
    constants: Mapping[str, object] = field(default_factory=dict)
    # With a span per block, programs add atomically into what `allocate` returns.
    atomic: bool = False
    allocate: Callable[[Tensor, tuple[int, ...]], Tensor] = Tensor.new_empty
    spans: Callable[[Tensor, Tensor, int, int], Tensor] = span_per_expert
    kernel: Any = field(default_factory=lambda: wgrad_tiles)

    def __call__(
        self,
        grad: Tensor,
        input: Tensor,
        sorted_token_ids: Tensor,
        expert_ids: Tensor,
        num_tokens_post_padded: Tensor,
        topk_weights: Tensor,
        weight_shape: tuple[int, int, int],
        block_size_m: int = 64,
        grad_per_route: bool = False,
        input_per_route: bool = False,
    ) -> Tensor:
        (experts, n, k), top_k = weight_shape, topk_weights.shape[1]
        if not len(grad):
            return grad.new_zeros(weight_shape)
        dw = self.allocate(grad, weight_shape)
        spans = self.spans(expert_ids, num_tokens_post_padded, block_size_m, experts)
        self.kernel[lambda meta: (len(spans) * triton.cdiv(n, meta["BLOCK_N"]) * triton.cdiv(k, meta["BLOCK_K"]),)](
            dw,
            grad,
            *grad.stride(),
            input,
            *input.stride(),
            topk_weights.contiguous(),
            sorted_token_ids,
            spans,
            topk_weights.numel(),
            1 if grad_per_route else top_k,
            1 if input_per_route else top_k,
            n,
            k,
            ATOMIC=self.atomic,
            **self.constants,
        )
        return dw.to(grad.dtype)


def split_by_block(**changes: Any) -> TritonWgrad:
    """Split-K: one program per sort block and tile, with fp32 atomics."""
    return TritonWgrad(**{"atomic": True, "allocate": _fp32_zeros, "spans": span_per_block, **changes})


def _fp32_zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros(shape, dtype=torch.float32)
