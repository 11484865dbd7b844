"""A8W4 stage 1: the gate and up projections, the activation and the requantisation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.activation import activate, clamp_limit
from moeverify_kernels.arguments import agreed, require_contiguous, require_no_objection
from moeverify_kernels.minifloats import quantize_mxfp8
from moeverify_kernels.mx_product import Product, Routing, check_operands, expert_product, load_routes, unpadded
from moeverify_kernels.opus_plans import NOT_OPUS, stage1_plan
from moeverify_kernels.plans import Config, stage_candidates
from moeverify_kernels.target import current_target, with_plan_in_name


def moe_stage1(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    sorted_ids: Tensor,
    sorted_weights: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    top_k: int,
    block_size_m: int | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
    bias: Tensor | None = None,
    doweight: bool = False,
    inter_dim_pad: int = 0,
    requantize: bool = True,
    expert_mask: Tensor | None = None,
    plan: str | None = None,
    config: Config | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """h[t, j] = act(gate * (W[e] a[t]) + bias[e]).

    Returns MXFP8, as (values [T, top_k, I] in a's dtype, scales [T, top_k, I / 32]), or bf16 without
    `requantize`. The rows of dropped routes and the padded columns are left unwritten.
    `block_size_m` is that of `plan`, the name of an Opus kernel, or else 32 by default. The sorted
    arrays hold local experts, so `expert_mask` changes nothing.
    """
    check_operands(a, a_scale, w, w_scale, bias)
    require_contiguous(sorted_ids=sorted_ids, sorted_weights=sorted_weights, sorted_expert_ids=sorted_expert_ids)
    if w.shape[1] % 64:
        raise ValueError(f"w must have 2 * I rows with I a multiple of 32, not {w.shape[1]}")
    (tokens, model_dim), inter_dim = a.shape, w.shape[1] // 2
    width = unpadded(inter_dim, inter_dim_pad)
    if plan is not None:
        opus = stage1_plan(plan)
        block_size_m = agreed(plan, "block_size_m", block_size_m, opus.sort_block_m)
        agreed(plan, "requantize", requantize, True)
        require_no_objection(plan, opus.objections(model_dim, inter_dim, inter_dim_pad))
    product = Product(a[:, None], a_scale[:, None], w, w_scale, model_dim, current_target())
    sort_block, target = 32 if block_size_m is None else block_size_m, product.target
    sizes = {"T": tokens, "E": len(w), "top_k": top_k, "D": model_dim, "I": inter_dim, "block_size_m": sort_block}
    tiling = product.plan(sort_block, 2 * width).under(config or target.tuned("moe_stage1", sizes))
    tiling = product.fitted(tiling, sort_block)
    out = a.new_empty((tokens, top_k, inter_dim), dtype=torch.uint8 if requantize else torch.bfloat16)
    out_scale = a.new_empty((tokens, top_k, inter_dim // 32), dtype=torch.uint8) if requantize else None
    gates = sorted_weights if doweight else None
    shaping = clamp_limit(activation, swiglu_limit), float(situ_beta), float(situ_linear_beta)
    if tokens and product.path == "hopper":
        routing = Routing(sorted_ids, gates, sorted_expert_ids, num_valid_ids, tokens, top_k, sort_block, "token")
        product.multiply_on_hopper(1, routing, bias, width, tiling, (out, out_scale, *shaping), activation)
    elif tokens:
        _stage1[(len(sorted_ids) // tiling.block_m * triton.cdiv(2 * width, tiling.block_n),)](
            out,
            out_scale,
            bias,
            None if bias is None else bias.stride(),
            sorted_ids,
            gates,
            sorted_expert_ids,
            num_valid_ids,
            tokens,
            top_k,
            inter_dim,
            width,
            shaping,
            SORT_BLOCK=sort_block,
            ACTIVATION=activation,
            **product.arguments(tiling),
            **tiling.launch_options(),
        )
    return out if out_scale is None else (out.view(a.dtype), out_scale)


moe_stage1.__dict__["moeverify"] = {
    "op": "stage1",
    "deterministic": True,
    "candidates": stage_candidates,
    "note": NOT_OPUS,
}


@triton.jit(do_not_specialize=["tokens", "top_k", "groups"], repr=with_plan_in_name("moe_stage1"))
def _stage1(
    out: tl.tensor,
    out_scale: tl.tensor,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    sorted_ids: tl.tensor,
    sorted_weights: tl.tensor,
    sorted_expert_ids: tl.tensor,
    num_valid_ids: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    inter_dim: tl.tensor,
    width: tl.tensor,
    limit_and_betas: tl.tuple,
    operands: tl.tuple,
    groups: tl.tensor,
    SORT_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FNUZ: tl.constexpr,
    PATH: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    IS_FAR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = BLOCK_N // 2
    tiles = (width + OUTPUTS - 1) // OUTPUTS
    block, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if block * BLOCK_M >= tl.load(num_valid_ids):
        return
    expert = tl.load(sorted_expert_ids + block * BLOCK_M // SORT_BLOCK).to(tl.int64)
    # Gate and up rows alternate in eights, so that one product serves both and a thread holds both of a pair.
    lane = tl.arange(0, BLOCK_N)
    column = tile * OUTPUTS + lane // 16 * 8 + lane % 8
    w_row = (column + lane // 8 % 2 * inter_dim).to(tl.int64)
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    token, slot, real = load_routes(sorted_ids, rows, tokens, top_k)
    z = expert_product(
        operands, token, 0, real, expert, w_row, column < width, groups, BLOCK_K, FNUZ, PATH, IS_RAGGED, IS_FAR
    )
    if sorted_weights is not None:
        z *= tl.load(sorted_weights + rows, mask=real, other=0.0)[:, None]
    if bias is not None:
        z += tl.load(bias + expert * bias_strides[0] + w_row * bias_strides[1], column < width, 0.0)[None, :]
    pairs = tl.permute(tl.reshape(z, (z.shape[0], OUTPUTS // 8, 2, 8)), (0, 1, 3, 2))
    g, u = tl.split(tl.reshape(pairs, (z.shape[0], OUTPUTS, 2)))
    h = activate(g, u, limit_and_betas[0], limit_and_betas[1], limit_and_betas[2], ACTIVATION)
    _store(out, out_scale, h, token * top_k + slot, real, tile, inter_dim, width, FNUZ)


@triton.jit
def _store(
    out: tl.tensor,
    out_scale: tl.tensor,
    h: tl.tensor,
    route: tl.tensor,
    real: tl.tensor,
    tile: tl.tensor,
    inter_dim: tl.tensor,
    width: tl.tensor,
    FNUZ: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = h.shape[1]
    if out_scale is not None:
        stored, scales = quantize_mxfp8(h, FNUZ)
        group = (tile * (OUTPUTS // 32) + tl.arange(0, OUTPUTS // 32))[None, :]
        tl.store(out_scale + route[:, None] * (inter_dim // 32) + group, scales, real[:, None] & (group < width // 32))
    else:
        stored = h.to(tl.bfloat16)
    columns = (tile * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    tl.store(out + route[:, None] * inter_dim + columns, stored, real[:, None] & (columns < width))
