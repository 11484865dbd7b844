"""A8W4 stage 1: the gate and up projections, the activation and the requantisation, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.activations import activate, clamp_limit
from moeverify_kernels.arguments import require_contiguous
from moeverify_kernels.minifloats import quantize_mxfp8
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
    block_size_m: int = 32,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
    bias: Tensor | None = None,
    doweight: bool = False,
    inter_dim_pad: int = 0,
    requantize: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """h[t, j] = act(gate * (W[e] a[t]) + bias[e]).

    Returns MXFP8, as (values [T, top_k, I] in a's dtype, scales [T, top_k, I / 32]), or bf16 without
    `requantize`. The rows of dropped routes and the padded columns are left unwritten.
    """
    check_operands(a, a_scale, w, w_scale, bias)
    require_contiguous(sorted_ids=sorted_ids, sorted_weights=sorted_weights, sorted_expert_ids=sorted_expert_ids)
    if w.shape[1] % 64:
        raise ValueError(f"w must have 2 * I rows with I a multiple of 32, not {w.shape[1]}")
    (tokens, model_dim), inter_dim = a.shape, w.shape[1] // 2
    width = unpadded(inter_dim, inter_dim_pad)
    target = current_target()
    plan = stage_plan(block_size_m, target.backend)
    out = a.new_empty((tokens, top_k, inter_dim), dtype=torch.uint8 if requantize else torch.bfloat16)
    out_scale = a.new_empty((tokens, top_k, inter_dim // 32), dtype=torch.uint8) if requantize else None
    if tokens:
        _stage1[(len(sorted_ids) // block_size_m * triton.cdiv(2 * width, plan.block_n),)](
            out,
            out_scale,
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
            inter_dim,
            width,
            model_dim // 32,
            clamp_limit(activation, swiglu_limit),
            float(situ_beta),
            float(situ_linear_beta),
            ACTIVATION=activation,
            **format_options(a, target),
            **plan.launch_options(),
        )
    return out if out_scale is None else (out.view(a.dtype), out_scale)


moe_stage1.__dict__["moeverify"] = {"op": "stage1", "deterministic": True}


@triton.jit(do_not_specialize=["tokens", "top_k", "groups"])
def _stage1(
    out: tl.tensor,
    out_scale: tl.tensor,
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
    inter_dim: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    limit: tl.tensor,
    beta: tl.tensor,
    linear_beta: tl.tensor,
    ACTIVATION: tl.constexpr,
    FNUZ: tl.constexpr,
    SCALED_DOT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = BLOCK_N // 2
    tiles = (width + OUTPUTS - 1) // OUTPUTS
    block, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if block * BLOCK_M >= tl.load(num_valid_ids):
        return
    expert = tl.load(sorted_expert_ids + block).to(tl.int64)
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    token, slot, real = load_routes(sorted_ids, rows, tokens, top_k)

    # Gate and up rows alternate, so that one product serves both.
    lane = tl.arange(0, BLOCK_N)
    column = tile * OUTPUTS + lane // 2
    w_row = (column + lane % 2 * inter_dim).to(tl.int64)
    z = mx_product(
        a + token * a_strides[0],
        a_scale + token * a_scale_strides[0],
        real,
        w + expert * w_strides[0] + w_row * w_strides[1],
        w_scale + expert * w_scale_strides[0] + w_row * w_scale_strides[1],
        column < width,
        a_strides[1],
        a_scale_strides[1],
        w_strides[2],
        w_scale_strides[2],
        groups,
        BLOCK_K,
        FNUZ,
        SCALED_DOT,
    )
    if sorted_weights is not None:
        z *= tl.load(sorted_weights + rows, mask=real, other=0.0)[:, None]
    if bias is not None:
        z += tl.load(bias + expert * bias_strides[0] + w_row * bias_strides[1], column < width, 0.0)[None, :]
    g, u = tl.split(tl.reshape(z, (BLOCK_M, OUTPUTS, 2)))
    h = activate(g, u, limit, beta, linear_beta, ACTIVATION)

    route = (token * top_k + slot)[:, None]
    if out_scale is not None:
        stored, scales = quantize_mxfp8(h, FNUZ)
        group = (tile * (OUTPUTS // 32) + tl.arange(0, OUTPUTS // 32))[None, :]
        tl.store(out_scale + route * (inter_dim // 32) + group, scales, real[:, None] & (group < width // 32))
    else:
        stored = h.to(tl.bfloat16)
    columns = (tile * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    tl.store(out + route * inter_dim + columns, stored, real[:, None] & (columns < width))
