"""The product that both A8W4 stages are built on: gathered MXFP8 rows times one expert's MXFP4 weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import require_shape
from moeverify_kernels.minifloats import apply_scales, decode_e2m1_pairs, decode_e4m3
from moeverify_kernels.target import Target


def check_operands(a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None) -> None:
    depth = a.shape[-1]
    if a.dtype not in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        raise TypeError(f"a must be float8_e4m3fn or float8_e4m3fnuz, not {a.dtype}")
    if depth % 32:
        raise ValueError(f"the last axis of a must be a multiple of 32, not {depth}")
    require_shape("a_scale", a_scale, *a.shape[:-1], depth // 32)
    require_shape("w", w, *w.shape[:2], depth // 2)
    require_shape("w_scale", w_scale, *w.shape[:2], depth // 32)
    if bias is not None:
        require_shape("bias", bias, *w.shape[:2])


def unpadded(inter_dim: int, inter_dim_pad: int) -> int:
    if inter_dim_pad % 32 or not 0 <= inter_dim_pad < inter_dim:
        raise ValueError(f"inter_dim_pad must be a multiple of 32 below {inter_dim}, not {inter_dim_pad}")
    return inter_dim - inter_dim_pad


def format_options(a: Tensor, target: Target) -> dict[str, bool]:
    fnuz = a.dtype == torch.float8_e4m3fnuz
    # dot_scaled takes no FNUZ, and Triton 3.6 cannot build it for gfx942 with scales on both sides.
    return {"FNUZ": fnuz, "SCALED_DOT": not fnuz and target.arch != "gfx942"}


def strided_bytes(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return tensor.view(torch.uint8), tensor.stride()


@triton.jit
def load_routes(
    sorted_ids: tl.tensor, rows: tl.tensor, tokens: tl.tensor, top_k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(token, slot, is real) for each sorted row."""
    packed = tl.load(sorted_ids + rows)
    token = (packed & 0xFFFFFF).to(tl.int64)
    slot = (packed >> 24).to(tl.int64)
    return token, slot, (token < tokens) & (slot < top_k)


@triton.jit
def _load_columns(
    rows: tl.tensor,
    row_mask: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    OTHER: tl.constexpr,
) -> tl.tensor:
    columns = start + tl.arange(0, WIDTH)
    mask = row_mask[:, None] & (columns < end)[None, :]
    return tl.load(rows[:, None] + columns.to(tl.int64)[None, :] * stride, mask=mask, other=OTHER)


@triton.jit
def mx_product(
    a_rows: tl.tensor,
    a_scale_rows: tl.tensor,
    a_mask: tl.tensor,
    w_rows: tl.tensor,
    w_scale_rows: tl.tensor,
    w_mask: tl.tensor,
    a_stride: tl.tensor,
    a_scale_stride: tl.tensor,
    w_stride: tl.tensor,
    w_scale_stride: tl.tensor,
    groups: tl.tensor,
    BLOCK_K: tl.constexpr,
    FNUZ: tl.constexpr,
    SCALED_DOT: tl.constexpr,
) -> tl.tensor:
    """Sum over `groups` blocks of 32, given pointers to the start of each row and the strides along K."""
    GROUPS: tl.constexpr = BLOCK_K // 32
    total = tl.zeros((a_rows.shape[0], w_rows.shape[0]), tl.float32)
    for group in range(0, groups, GROUPS):
        a = _load_columns(a_rows, a_mask, a_stride, group * 32, groups * 32, BLOCK_K, 0)
        w = _load_columns(w_rows, w_mask, w_stride, group * 16, groups * 16, BLOCK_K // 2, 0)
        a_scale = _load_columns(a_scale_rows, a_mask, a_scale_stride, group, groups, GROUPS, 127)
        w_scale = _load_columns(w_scale_rows, w_mask, w_scale_stride, group, groups, GROUPS, 127)
        if SCALED_DOT:
            total = tl.dot_scaled(a, a_scale, "e4m3", tl.trans(w), w_scale, "e2m1", total)
        else:
            a_values = apply_scales(decode_e4m3(a, FNUZ), a_scale).to(tl.bfloat16)
            w_values = apply_scales(decode_e2m1_pairs(w), w_scale).to(tl.bfloat16)
            total = tl.dot(a_values, tl.trans(w_values), total)
    return total
