"""The sum of each token's rows in a buffer of routes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import agreed, require_contiguous, require_shape
from moeverify_kernels.minifloats import apply_scales, decode_e4m3
from moeverify_kernels.opus_plans import NOT_OPUS, stage2_plan

_ELEMENTS = 1 << 13
_SLOTS = 8


def moe_reduce(
    route_out: Tensor,
    top_k: int,
    topk_ids: Tensor | None = None,
    num_experts: int | None = None,
    expert_mask: Tensor | None = None,
    out_mode: str | None = None,
    plan: str | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """bf16 [T, D], from bf16 [T, top_k, D] or from MXFP8 route-out, uint8 [T * top_k, D + D / 8].

    Given `topk_ids` and `num_experts`, it reads no row of a dropped route. `plan` decides the width of a program.
    Given `topk_weights`, it gates each row.
    """
    is_fp8, routes, width = route_out.dtype == torch.uint8, route_out, None
    if plan is not None:
        opus = stage2_plan(plan)
        out_mode, width = agreed(plan, "out_mode", out_mode, opus.out_mode), opus.reduce_width
    if out_mode not in (None, "fp8" if is_fp8 else "bf16"):
        raise ValueError(f"{route_out.dtype} is not the buffer of out_mode={out_mode!r}")
    if is_fp8 and routes.dim() == 2 and not (len(routes) % top_k or routes.shape[1] % 9):
        routes = torch.unflatten(routes, 0, (len(routes) // top_k, top_k))
    elif routes.dtype != torch.bfloat16 or routes.shape[1:-1] != (top_k,):
        raise ValueError(f"{routes.dtype} {tuple(routes.shape)} is no buffer of {top_k} routes for each token")
    tokens, model_dim = len(routes), routes.shape[2] // 9 * 8 if is_fp8 else routes.shape[2]
    if topk_ids is not None:
        require_shape("topk_ids", topk_ids, tokens, top_k)
        if num_experts is None:
            raise ValueError("topk_ids needs num_experts")
    if expert_mask is not None:
        require_contiguous(expert_mask=expert_mask)
    if topk_weights is not None:
        require_shape("topk_weights", topk_weights, tokens, top_k)
    out = routes.new_empty((tokens, model_dim), dtype=torch.bfloat16)
    return summed_routes(out, routes, topk_ids, num_experts or 0, expert_mask, width, gates=topk_weights)


moe_reduce.__dict__["moeverify"] = {"op": "reduce", "deterministic": True, "accepts": ["large_ids"], "note": NOT_OPUS}


def summed_routes(
    out: Tensor,
    routes: Tensor,
    topk_ids: Tensor | None,
    num_experts: int,
    expert_mask: Tensor | None = None,
    width: int | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    """Fill the contiguous `out`, of any float dtype, from `routes` [T, top_k, a row]. uint8 is MXFP8 route-out."""
    (tokens, model_dim), top_k, is_fp8 = out.shape, routes.shape[1], routes.dtype == torch.uint8
    # With fewer slots, a program has more tokens.
    columns, slots = 1024 if model_dim >= 1024 else 64, min(triton.next_power_of_2(max(2, top_k)), _SLOTS)
    width, rows = width or columns, _ELEMENTS // slots // columns
    if out.numel():
        _reduce[(triton.cdiv(tokens, rows) * triton.cdiv(model_dim, width),)](
            out,
            (routes, *routes.stride()),
            topk_ids,
            *((0, 0) if topk_ids is None else topk_ids.stride()),
            expert_mask,
            gates,
            (0, 0) if gates is None else gates.stride(),
            tokens,
            top_k,
            num_experts,
            model_dim,
            width,
            is_fp8,
            rows,
            slots,
            columns,
        )
    return out


@triton.jit(do_not_specialize=["token_stride", "slot_stride", "tokens", "top_k", "experts"])
def _reduce(
    out: tl.tensor,
    routes: tl.tuple,
    topk_ids: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    expert_mask: tl.tensor,
    gates: tl.tensor,
    gate_strides: tl.tuple,
    tokens: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    model_dim: tl.tensor,
    width: tl.tensor,
    FP8: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = (model_dim + width - 1) // width
    first_token, start = tl.program_id(0) // tiles * TOKENS, tl.program_id(0) % tiles * width
    end = tl.minimum(start + width, model_dim)
    lane = tl.arange(0, TOKENS * SLOTS)[:, None]
    token = (first_token + lane // SLOTS).to(tl.int64)
    for first in range(start, end, COLUMNS):
        column = (first + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        total = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for first_slot in range(0, top_k, SLOTS):
            slot = (first_slot + lane % SLOTS).to(tl.int64)
            written = (token < tokens) & (slot < top_k)
            if topk_ids is not None:
                expert = tl.load(topk_ids + token * token_stride + slot * slot_stride, written, -1)
                written = (expert >= 0) & (expert < experts)
                if expert_mask is not None:
                    written = tl.load(expert_mask + expert, written, 0) != 0
            row = routes[0] + token * routes[1] + slot * routes[2]
            stored = tl.load(row + column * routes[3], written & (column < end), 0)
            if FP8:
                group = (first // 8 + tl.arange(0, COLUMNS // 8)).to(tl.int64)[None, :]
                scales = tl.load(row + (model_dim + group) * routes[3], written & (group < end // 8), 0)
                values = apply_scales(decode_e4m3(stored, False), scales)
            else:
                values = stored.to(tl.float32)
            if gates is not None:
                values *= tl.load(gates + token * gate_strides[0] + slot * gate_strides[1], written, 0.0)
            total += tl.sum(tl.reshape(values, (TOKENS, SLOTS, COLUMNS)), axis=1)
        summed = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        tl.store(out + summed * model_dim + column, total.to(out.dtype.element_ty), (summed < tokens) & (column < end))
