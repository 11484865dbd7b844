"""The stable counting sort behind both routing layouts.

Routes are taken in chunks. A route's row is its expert's first row, plus that expert's routes in earlier chunks,
plus those before it in its own chunk. No row is chosen by an atomic, so the order is always the same.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import require_shape

_CHUNK = 128
_SCAN_CHUNKS = 128
_SCAN_EXPERTS = 32
_OFFSET_EXPERTS = 1024


def check_routing(topk_ids: Tensor, num_experts: int, block_size_m: int) -> None:
    if topk_ids.dim() != 2 or topk_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_ids must be a matrix of int32 or int64, not {topk_ids.dtype} {list(topk_ids.shape)}")
    if min(num_experts, block_size_m, topk_ids.shape[1]) < 1:
        raise ValueError("num_experts, block_size_m and top_k must be positive")
    if topk_ids.numel() + num_experts * block_size_m >= 1 << 31:
        raise NotImplementedError("the sorted rows are numbered in int32, and there would be too many")


def sort_by_expert(
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    expert_mask: Tensor | None,
    num_experts: int,
    block_size_m: int,
    ids: Tensor,
    weights: Tensor | None,
    block_experts: Tensor,
    totals: Tensor,
) -> None:
    """Write the real rows, the blocks in use and totals[0]. With `weights` ids are packed, and otherwise flat."""
    if expert_mask is not None:
        require_shape("expert_mask", expert_mask, num_experts)
        expert_mask = expert_mask.contiguous()
    routes, top_k = topk_ids.numel(), topk_ids.shape[1]
    if not routes:
        totals[:1].zero_()
        return
    chunks = triton.cdiv(routes, _CHUNK)
    counts = ids.new_zeros((chunks, num_experts))
    earlier = torch.empty_like(counts)
    loads, starts, local_ids = (ids.new_empty(num_experts) for _ in range(3))
    routing = (topk_ids, *topk_ids.stride(), expert_mask, routes, top_k, num_experts)
    _count[(chunks,)](counts, *routing, _CHUNK)
    _scan_chunks[(triton.cdiv(num_experts, _SCAN_EXPERTS),)](
        earlier, loads, counts, chunks, num_experts, _SCAN_CHUNKS, _SCAN_EXPERTS
    )
    _scan_experts[(1,)](starts, local_ids, totals, loads, expert_mask, num_experts, block_size_m, _OFFSET_EXPERTS)
    weight_strides = (0, 0) if topk_weights is None else topk_weights.stride()
    _place[(chunks,)](
        ids,
        weights,
        block_experts,
        earlier,
        starts,
        local_ids,
        topk_weights,
        *weight_strides,
        *routing,
        block_size_m,
        _CHUNK,
    )


_SIZES = ["token_stride", "slot_stride", "routes", "top_k", "experts"]


@triton.jit
def _chunk_of_routes(
    topk_ids: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    expert_mask: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(token, slot, expert) for this program's routes. The expert is -1 if the route is not to be sorted."""
    route = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    token, slot = route // top_k, route % top_k
    expert = tl.load(topk_ids + token * token_stride + slot * slot_stride, route < routes, -1)
    live = (expert >= 0) & (expert < experts)
    if expert_mask is not None:
        live = live & (tl.load(expert_mask + expert, live, 0) != 0)
    return token, slot, tl.where(live, expert, -1).to(tl.int32)


@triton.jit(do_not_specialize=_SIZES)
def _count(
    counts: tl.tensor,
    topk_ids: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    expert_mask: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    _, _, expert = _chunk_of_routes(topk_ids, token_stride, slot_stride, expert_mask, routes, top_k, experts, CHUNK)
    ones = tl.full((CHUNK,), 1, tl.int32)
    tl.atomic_add(counts + tl.program_id(0).to(tl.int64) * experts + expert, ones, expert >= 0, sem="relaxed")


@triton.jit(do_not_specialize=["chunks", "experts"])
def _scan_chunks(
    earlier: tl.tensor,
    loads: tl.tensor,
    counts: tl.tensor,
    chunks: tl.tensor,
    experts: tl.tensor,
    CHUNKS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    total = tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, chunks, CHUNKS):
        chunk = (first + tl.arange(0, CHUNKS)).to(tl.int64)[:, None]
        offsets, inside = chunk * experts + expert[None, :], (chunk < chunks) & (expert < experts)[None, :]
        count = tl.load(counts + offsets, inside, 0)
        tl.store(earlier + offsets, total[None, :] + tl.cumsum(count, axis=0) - count, inside)
        total += tl.sum(count, axis=0)
    tl.store(loads + expert, total, expert < experts)


@triton.jit(do_not_specialize=["experts", "block"])
def _scan_experts(
    starts: tl.tensor,
    local_ids: tl.tensor,
    totals: tl.tensor,
    loads: tl.tensor,
    expert_mask: tl.tensor,
    experts: tl.tensor,
    block: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    rows, unmasked = tl.zeros((1,), tl.int32), tl.zeros((1,), tl.int32)
    for first in range(0, experts, EXPERTS):
        expert = first + tl.arange(0, EXPERTS)
        inside = expert < experts
        padded = (tl.load(loads + expert, inside, 0) + block - 1) // block * block
        tl.store(starts + expert, rows + tl.cumsum(padded, axis=0) - padded, inside)
        rows += tl.sum(padded, axis=0)
        kept = inside.to(tl.int32)
        if expert_mask is not None:
            kept = (tl.load(expert_mask + expert, inside, 0) != 0).to(tl.int32)
        tl.store(local_ids + expert, unmasked + tl.cumsum(kept, axis=0) - kept, inside)
        unmasked += tl.sum(kept, axis=0)
    tl.store(totals + tl.arange(0, 1), rows)


@triton.jit(do_not_specialize=[*_SIZES, "weight_token_stride", "weight_slot_stride", "block"])
def _place(
    ids: tl.tensor,
    weights: tl.tensor,
    block_experts: tl.tensor,
    earlier: tl.tensor,
    starts: tl.tensor,
    local_ids: tl.tensor,
    topk_weights: tl.tensor,
    weight_token_stride: tl.tensor,
    weight_slot_stride: tl.tensor,
    topk_ids: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    expert_mask: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    block: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    token, slot, expert = _chunk_of_routes(
        topk_ids, token_stride, slot_stride, expert_mask, routes, top_k, experts, CHUNK
    )
    lane, live = tl.arange(0, CHUNK), expert >= 0
    before = (expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])
    row = tl.sum(before.to(tl.int32), axis=0) + tl.load(starts + expert, live, 0)
    row += tl.load(earlier + tl.program_id(0).to(tl.int64) * experts + expert, live, 0)
    if weights is not None:
        tl.store(ids + row, ((slot << 24) | token).to(tl.int32), live)
        gate = tl.load(topk_weights + token * weight_token_stride + slot * weight_slot_stride, live, 0.0)
        tl.store(weights + row, gate, live)
    else:
        tl.store(ids + row, (token * top_k + slot).to(tl.int32), live)
    # Every block in use begins with a route.
    leads = live & (row % block == 0)
    tl.store(block_experts + row // block, tl.load(local_ids + expert, leads, 0), leads)
