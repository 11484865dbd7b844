"""A8W4 stage 2: the down projection of each route, gated and stored in bf16, then summed in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import require_contiguous, require_shape
from moeverify_kernels.mx_product import (
    check_operands,
    format_options,
    load_routes,
    mx_product,
    strided_bytes,
    unpadded,
)
from moeverify_kernels.plans import stage_plan
from moeverify_kernels.target import current_target

_REDUCE_TOKENS = 16
_REDUCE_COLUMNS = 256


def moe_stage2(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    sorted_ids: Tensor,
    sorted_weights: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    block_size_m: int = 32,
    bias: Tensor | None = None,
    doweight: bool = True,
    inter_dim_pad: int = 0,
) -> Tensor:
    """out[t] = sum over j of gate * (W[e] a[t, j] + bias[e]), as bf16 [T, D]."""
    check_operands(a, a_scale, w, w_scale, bias)
    require_contiguous(sorted_ids=sorted_ids, sorted_weights=sorted_weights, sorted_expert_ids=sorted_expert_ids)
    (tokens, top_k, inter_dim), (experts, model_dim) = a.shape, w.shape[:2]
    require_shape("topk_ids", topk_ids, tokens, top_k)
    groups = unpadded(inter_dim, inter_dim_pad) // 32
    target = current_target()
    plan = stage_plan(block_size_m, target.backend)
    out = a.new_empty((tokens, model_dim), dtype=torch.bfloat16)
    if not out.numel():
        return out
    routes = out.new_empty((tokens, top_k, model_dim))
    _stage2_routes[(len(sorted_ids) // block_size_m * triton.cdiv(model_dim, plan.block_n),)](
        routes,
        *strided_bytes(a),
        *strided_bytes(a_scale),
        *strided_bytes(w),
        *strided_bytes(w_scale),
        bias,
        None if bias is None else bias.stride(),
        sorted_ids,
        sorted_weights if doweight else None,
        sorted_expert_ids,
        num_valid_ids,
        tokens,
        top_k,
        model_dim,
        groups,
        **format_options(a, target),
        **plan.launch_options(),
    )
    _stage2_reduce[(triton.cdiv(tokens, _REDUCE_TOKENS) * triton.cdiv(model_dim, _REDUCE_COLUMNS),)](
        out,
        routes,
        topk_ids,
        *topk_ids.stride(),
        tokens,
        top_k,
        experts,
        model_dim,
        _REDUCE_TOKENS,
        _REDUCE_COLUMNS,
    )
    return out


moe_stage2.__dict__["moeverify"] = {"op": "stage2", "deterministic": True, "accepts": ["large_ids"]}


@triton.jit(do_not_specialize=["tokens", "top_k", "groups"])
def _stage2_routes(
    routes: tl.tensor,
    a: tl.tensor,
    a_strides: tl.tuple,
    a_scale: tl.tensor,
    a_scale_strides: tl.tuple,
    w: tl.tensor,
    w_strides: tl.tuple,
    w_scale: tl.tensor,
    w_scale_strides: tl.tuple,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    sorted_ids: tl.tensor,
    sorted_weights: tl.tensor,
    sorted_expert_ids: tl.tensor,
    num_valid_ids: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    model_dim: tl.tensor,
    groups: tl.tensor,
    FNUZ: tl.constexpr,
    SCALED_DOT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles = (model_dim + BLOCK_N - 1) // BLOCK_N
    block, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if block * BLOCK_M >= tl.load(num_valid_ids):
        return
    expert = tl.load(sorted_expert_ids + block).to(tl.int64)
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    token, slot, real = load_routes(sorted_ids, rows, tokens, top_k)
    column = (tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    inside = column < model_dim
    y = mx_product(
        a + token * a_strides[0] + slot * a_strides[1],
        a_scale + token * a_scale_strides[0] + slot * a_scale_strides[1],
        real,
        w + expert * w_strides[0] + column * w_strides[1],
        w_scale + expert * w_scale_strides[0] + column * w_scale_strides[1],
        inside,
        a_strides[2],
        a_scale_strides[2],
        w_strides[2],
        w_scale_strides[2],
        groups,
        BLOCK_K,
        FNUZ,
        SCALED_DOT,
    )
    if bias is not None:
        y += tl.load(bias + expert * bias_strides[0] + column * bias_strides[1], inside, 0.0)[None, :]
    if sorted_weights is not None:
        y *= tl.load(sorted_weights + rows, mask=real, other=0.0)[:, None]
    destination = routes + (token * top_k + slot)[:, None] * model_dim + column[None, :]
    tl.store(destination, y.to(tl.bfloat16), real[:, None] & inside[None, :])


@triton.jit(do_not_specialize=["token_stride", "slot_stride", "tokens", "top_k", "experts"])
def _stage2_reduce(
    out: tl.tensor,
    routes: tl.tensor,
    topk_ids: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    model_dim: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = (model_dim + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for slot in range(top_k):
        # Nothing wrote the row of a dropped route.
        expert = tl.load(topk_ids + token * token_stride + slot_stride.to(tl.int64) * slot, token < tokens, -1)
        written = (expert >= 0) & (expert < experts) & (column < model_dim)
        total += tl.load(routes + (token * top_k + slot) * model_dim + column, written, 0.0).to(tl.float32)
    tl.store(out + token * model_dim + column, total.to(tl.bfloat16), (token < tokens) & (column < model_dim))
