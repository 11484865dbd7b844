"""A8W4 stage 2: the down projection of each route, gated, rounded to bf16 and summed as the output mode says."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import agreed, require_contiguous, require_no_objection, require_shape
from moeverify_kernels.minifloats import quantize_route_out
from moeverify_kernels.mx_product import (
    Product,
    Routing,
    check_operands,
    expert_product,
    load_routes,
    unpadded,
)
from moeverify_kernels.opus_plans import NOT_OPUS, OUT_MODES, Stage2Plan, stage2_plan
from moeverify_kernels.plans import Config, Plan, stage_candidates
from moeverify_kernels.reduce import moe_reduce
from moeverify_kernels.target import current_target, with_plan_in_name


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
    block_size_m: int | None = None,
    bias: Tensor | None = None,
    doweight: bool = True,
    inter_dim_pad: int = 0,
    out_mode: str | None = None,
    sorted_rows: bool | None = None,
    expert_mask: Tensor | None = None,
    reduce: bool = True,
    plan: str | None = None,
    config: Config | None = None,
) -> Tensor:
    """out[t] = sum over j of gate * (W[e] a[t, j] + bias[e]), as bf16 [T, D]. Without `reduce`, the routes' buffer.

    `plan`, the name of an Opus kernel, decides the tile, `block_size_m`, `out_mode` and `sorted_rows`. Without
    one they default to 32, "bf16" and False.
    """
    check_operands(a, a_scale, w, w_scale, bias)
    require_contiguous(sorted_ids=sorted_ids, sorted_weights=sorted_weights, sorted_expert_ids=sorted_expert_ids)
    (tokens, top_k), (experts, model_dim), inter_dim = topk_ids.shape, w.shape[:2], a.shape[-1]
    opus = None if plan is None else stage2_plan(plan)
    if opus:
        block_size_m = agreed(opus.name, "block_size_m", block_size_m, opus.sort_block_m)
        out_mode = agreed(opus.name, "out_mode", out_mode, opus.out_mode)
        sorted_rows = agreed(opus.name, "sorted_rows", sorted_rows, opus.sorted_rows)
        require_no_objection(opus.name, opus.objections(model_dim, inter_dim, inter_dim_pad))
    sort_block, out_mode = 32 if block_size_m is None else block_size_m, "bf16" if out_mode is None else out_mode
    require_shape("a", a, *((len(a),) if sorted_rows else (tokens, top_k)), inter_dim)
    if sorted_rows:
        a, a_scale = a[:, None], a_scale[:, None]
    product = Product(a, a_scale, w, w_scale, unpadded(inter_dim, inter_dim_pad), current_target())
    sizes = {"T": tokens, "E": experts, "top_k": top_k, "D": model_dim, "I": inter_dim, "block_size_m": sort_block}
    config = config or product.target.tuned("moe_stage2", {**sizes, "plan": plan, "out_mode": out_mode})
    tiling = product.fitted(_default_tiling(product, sort_block, opus).under(config), sort_block)
    routes = _route_buffer(a, tokens, top_k, model_dim, out_mode, reduce)
    gates, row_of = sorted_weights if doweight else None, "sorted" if sorted_rows else "route"
    if routes.numel() and product.path == "hopper":
        routing = Routing(sorted_ids, gates, sorted_expert_ids, num_valid_ids, tokens, top_k, sort_block, row_of)
        product.multiply_on_hopper(2, routing, bias, model_dim, tiling, (routes,), out_mode)
    elif routes.numel():
        _stage2[(len(sorted_ids) // tiling.block_m * triton.cdiv(model_dim, tiling.block_n * tiling.sweep),)](
            routes,
            bias,
            None if bias is None else bias.stride(),
            sorted_ids,
            gates,
            sorted_expert_ids,
            num_valid_ids,
            tokens,
            top_k,
            model_dim,
            SORT_BLOCK=sort_block,
            SORTED_ROWS=bool(sorted_rows),
            OUT_MODE=out_mode,
            SWEEP=tiling.sweep,
            **product.arguments(tiling),
            **tiling.launch_options(),
        )
    if out_mode == "atomic" or not reduce:
        return routes
    all_experts = experts if expert_mask is None else len(expert_mask)
    return moe_reduce(routes, top_k, topk_ids, all_experts, expert_mask, plan=plan)


moe_stage2.__dict__["moeverify"] = {
    "op": "stage2",
    "deterministic": True,
    "accepts": ["large_ids"],
    "candidates": stage_candidates,
    "note": NOT_OPUS,
}


def _default_tiling(product: Product, sort_block: int, opus: Stage2Plan | None) -> Plan:
    """An Opus plan gives the tile of outputs. The step along the sum stays ours, to fit any target's shared memory."""
    if not opus:
        return product.plan(sort_block, product.w.shape[1])
    tiling = product.plan(opus.block_m, opus.block_n)
    return replace(tiling, block_n=opus.block_n, num_warps=8 if opus.block_n > 128 else 4)


def _route_buffer(like: Tensor, tokens: int, top_k: int, model_dim: int, out_mode: str, reduce: bool) -> Tensor:
    if out_mode not in OUT_MODES:
        raise ValueError(f"out_mode must be one of {OUT_MODES}, not {out_mode!r}")
    if out_mode == "atomic":
        if not reduce:
            raise ValueError("the atomic mode has no buffer of routes to return")
        return like.new_zeros((tokens, model_dim), dtype=torch.bfloat16)
    if out_mode == "bf16":
        return like.new_empty((tokens, top_k, model_dim), dtype=torch.bfloat16)
    if model_dim % 8:
        raise ValueError(f"MXFP8 route-out needs a model dimension that is a multiple of 8, not {model_dim}")
    return like.new_empty((tokens * top_k, model_dim + model_dim // 8), dtype=torch.uint8)


@triton.jit(do_not_specialize=["tokens", "top_k", "groups"], repr=with_plan_in_name("moe_stage2"))
def _stage2(
    routes: tl.tensor,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    sorted_ids: tl.tensor,
    sorted_weights: tl.tensor,
    sorted_expert_ids: tl.tensor,
    num_valid_ids: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    model_dim: tl.tensor,
    operands: tl.tuple,
    groups: tl.tensor,
    SORT_BLOCK: tl.constexpr,
    SORTED_ROWS: tl.constexpr,
    OUT_MODE: tl.constexpr,
    SWEEP: tl.constexpr,
    FNUZ: tl.constexpr,
    PATH: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    IS_FAR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    tiles = (model_dim + BLOCK_N - 1) // BLOCK_N
    sweeps = (tiles + SWEEP - 1) // SWEEP
    first, first_tile = tl.program_id(0) // sweeps * BLOCK_M, tl.program_id(0) % sweeps * SWEEP
    end_tile = tl.minimum(first_tile + SWEEP, tiles) if SWEEP > 1 else first_tile + 1
    if first >= tl.load(num_valid_ids):
        return
    expert = tl.load(sorted_expert_ids + first // SORT_BLOCK).to(tl.int64)
    rows = first + tl.arange(0, BLOCK_M)
    token, slot, real = load_routes(sorted_ids, rows, tokens, top_k)
    outer, inner = (rows.to(tl.int64), 0) if SORTED_ROWS else (token, slot)
    gates = None if sorted_weights is None else tl.load(sorted_weights + rows, real, 0.0)[:, None]
    for tile in range(first_tile, end_tile):
        column = (tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
        inside = column < model_dim
        y = expert_product(
            operands, outer, inner, real, expert, column, inside, groups, BLOCK_K, FNUZ, PATH, IS_RAGGED, IS_FAR
        )
        if bias is not None:
            y += tl.load(bias + expert * bias_strides[0] + column * bias_strides[1], inside, 0.0)[None, :]
        if sorted_weights is not None:
            y *= gates
        _store(routes, y.to(tl.bfloat16), token, token * top_k + slot, real, tile, model_dim, OUT_MODE)


@triton.jit
def _store(
    routes: tl.tensor,
    y: tl.tensor,
    token: tl.tensor,
    route: tl.tensor,
    real: tl.tensor,
    tile: tl.tensor,
    model_dim: tl.tensor,
    OUT_MODE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = y.shape[1]
    column = (tile * WIDTH + tl.arange(0, WIDTH))[None, :]
    mask = real[:, None] & (column < model_dim)
    if OUT_MODE == "atomic":
        tl.atomic_add(routes + token[:, None] * model_dim + column, y, mask, sem="relaxed")
    elif OUT_MODE == "bf16":
        tl.store(routes + route[:, None] * model_dim + column, y, mask)
    else:
        codes, scales = quantize_route_out(y.to(tl.float32))
        row = routes + route[:, None] * (model_dim + model_dim // 8)
        group = (tile * (WIDTH // 8) + tl.arange(0, WIDTH // 8))[None, :]
        tl.store(row + column, codes, mask)
        tl.store(row + model_dim + group, scales, real[:, None] & (group < model_dim // 8))
