"""The Triton kernel of both stages. A program takes some sorted rows through one tile of their expert's weights."""

import triton
import triton.language as tl

from moeverify_kernels.minifloats import quantize_mxfp8
from moeverify_suites.specimens.bases.jit import jit_unspecialised
from moeverify_suites.specimens.bases.triton_products import tile_product

# The activation is chosen at run time by its place here, so that one compilation serves all four.
ACTIVATIONS = ("silu", "gelu", "swiglu", "situv2")


@jit_unspecialised
def route_tiles(
    out: tl.tensor,
    out_scale: tl.tensor,
    a: tl.tensor,
    a_token_stride: tl.tensor,
    a_slot_stride: tl.tensor,
    a_k_stride: tl.tensor,
    a_scale: tl.tensor,
    a_scale_token_stride: tl.tensor,
    a_scale_slot_stride: tl.tensor,
    a_scale_k_stride: tl.tensor,
    w: tl.tensor,
    w_expert_stride: tl.tensor,
    w_row_stride: tl.tensor,
    w_k_stride: tl.tensor,
    w_scale: tl.tensor,
    w_scale_expert_stride: tl.tensor,
    w_scale_row_stride: tl.tensor,
    w_scale_k_stride: tl.tensor,
    bias: tl.tensor,
    sorted_ids: tl.tensor,
    sorted_weights: tl.tensor,
    sorted_expert_ids: tl.tensor,
    num_valid_ids: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    sort_block: tl.tensor,
    doweight: tl.tensor,
    depth: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    activation: tl.tensor,
    limit: tl.tensor,
    beta: tl.tensor,
    linear_beta: tl.tensor,
    STAGE: tl.constexpr,
    FNUZ: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALES_AFTER: tl.constexpr,
    ATOMIC: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    """Output rows are `pitch` long, of which `width` columns are computed."""
    tiles = (width + COLUMNS - 1) // COLUMNS
    if FAULT == "rows on grid axis y":
        row_tile, tile = tl.program_id(1), tl.program_id(0)
    else:
        row_tile, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    step = tl.minimum(sort_block, ROWS)
    if row_tile * step >= tl.load(num_valid_ids):
        return
    expert = tl.load(sorted_expert_ids + row_tile * step // sort_block).to(tl.int64)
    lanes = tl.arange(0, ROWS)
    packed = tl.load(sorted_ids + row_tile * step + lanes, lanes < step, 0x7FFFFFFF)
    token, slot = (packed & 0xFFFFFF).to(tl.int64), (packed >> 24).to(tl.int64)
    real = (token < tokens) & (slot < top_k)
    gate = tl.load(sorted_weights + row_tile * step + lanes, real & (doweight != 0), 1.0)[:, None]

    if STAGE == 1:  # A column's gate and up rows are neighbours in the tile.
        pairs = tl.arange(0, 2 * COLUMNS)
        w_exists = tile * COLUMNS + pairs // 2 < width
        w_row = (tile * COLUMNS + pairs // 2 + pairs % 2 * (width if FAULT == "up follows width" else pitch)).to(
            tl.int64
        )
        w_rows = 2 * pitch
    else:
        w_row = (tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
        w_exists = w_row < width
        w_rows = pitch
    w_offsets = expert * w_expert_stride + w_row * w_row_stride
    if FAULT == "weights wrap at 4 GiB":
        w_offsets = w_offsets & 0xFFFFFFFF
    a_scale_offsets = token * a_scale_token_stride + slot * a_scale_slot_stride
    if FAULT == "32-bit scale offsets":
        a_scale_offsets = a_scale_offsets.to(tl.int32)
    z = tile_product(
        (a + token * a_token_stride + slot * a_slot_stride, real, a_k_stride),
        (a_scale + a_scale_offsets, real, a_scale_k_stride),
        (w + w_offsets, w_exists, w_k_stride),
        (w_scale + expert * w_scale_expert_stride + w_row * w_scale_row_stride, w_exists, w_scale_k_stride),
        depth,
        BLOCK_K,
        FNUZ,
        SCALES_AFTER,
        FAULT,
    )
    row_bias = tl.load(bias + expert * w_rows + w_row, w_exists, 0.0)[None, :]

    row = token if ATOMIC else token * top_k + slot
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    offsets = row[:, None] * pitch + columns[None, :]
    if FAULT == "32-bit output offsets":
        offsets = offsets.to(tl.int32)
    stored = lanes < step if FAULT == "stores padding rows" else real
    inside = stored[:, None] & (columns < width)[None, :]
    if STAGE == 1:
        g, u = tl.split(tl.reshape(z * gate + row_bias, (ROWS, COLUMNS, 2)))
        values = _activated(g, u, activation, limit, beta, linear_beta)
    else:
        values = (z + row_bias) * gate
    if out_scale is not None:
        codes, scales = quantize_mxfp8(values, FNUZ)
        groups = (tile * (COLUMNS // 32) + tl.arange(0, COLUMNS // 32))[None, :]
        groups_inside = groups < (width if FAULT == "bounds scales in elements" else width // 32)
        tl.store(out_scale + row[:, None] * (pitch // 32) + groups, scales, real[:, None] & groups_inside)
        tl.store(out + offsets, codes, inside)
    elif ATOMIC:
        tl.atomic_add(out + offsets, values, inside, sem="relaxed")
    else:
        tl.store(out + offsets, values.to(out.dtype.element_ty), inside)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _soft_clamp(x: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """beta * tanh(x / beta)"""
    return beta * (2.0 * _sigmoid(2.0 * x / beta) - 1.0)


@triton.jit
def _activated(
    g: tl.tensor, u: tl.tensor, activation: tl.tensor, limit: tl.tensor, beta: tl.tensor, linear_beta: tl.tensor
) -> tl.tensor:
    g, u = tl.minimum(g, limit), tl.maximum(tl.minimum(u, limit), -limit)
    if activation == 0:
        h = g * _sigmoid(g) * u
    elif activation == 1:
        h = g * (0.5 + 0.5 * tl.erf(g * 0.7071067811865476)) * u
    elif activation == 2:
        h = g * _sigmoid(1.702 * g) * (u + 1.0)
    else:
        h = _soft_clamp(g, beta) * _sigmoid(g) * _soft_clamp(u, linear_beta)
    return h
