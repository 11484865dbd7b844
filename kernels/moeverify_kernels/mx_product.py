"""The product that both A8W4 stages are built on: gathered MXFP8 rows times one expert's MXFP4 weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import require_shape
from moeverify_kernels.hopper import decoded_activations, fits_hopper, load_activations, load_weights
from moeverify_kernels.minifloats import apply_scales, decode_e2m1_pairs, decode_e4m3
from moeverify_kernels.plans import Plan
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


@dataclass(frozen=True)
class Product:
    """The first `depth` terms of a's rows times w's. `a` has two axes of rows."""

    a: Tensor
    a_scale: Tensor
    w: Tensor
    w_scale: Tensor
    depth: int
    target: Target

    @property
    def is_fnuz(self) -> bool:
        return self.a.dtype == torch.float8_e4m3fnuz

    @property
    def path(self) -> str:
        if self.target.is_hopper and fits_hopper(self.w, self.depth):
            return "hopper"
        # dot_scaled takes no FNUZ, and Triton 3.6 cannot build it for gfx942 with scales on both sides.
        return "decoded" if self.is_fnuz or self.target.arch == "gfx942" else "scaled"

    def fitted(self, plan: Plan, sort_block: int) -> Plan:
        if sort_block % plan.block_m:
            raise NotImplementedError(f"a tile of {plan.block_m} rows would span two sort blocks of {sort_block}")
        if self.path != "hopper":
            return plan
        # Hopper's loop has no masks, so its step must divide the depth.
        return replace(plan, block_k=max(128, min(plan.block_k, self.depth & -self.depth)))

    def arguments(self) -> dict[str, Any]:
        """For `expert_product`. Each operand is its pointer and its three strides."""
        a, w = self.a.view(torch.uint8), self.w.view(torch.uint8)
        if self.path == "hopper":
            a, w = decoded_activations(self.a, self.a_scale, self.depth), w[..., : self.depth // 2].view(torch.int32)
        operands = (a, self.a_scale.view(torch.uint8), w, self.w_scale.view(torch.uint8))
        return {
            "operands": tuple((tensor, *tensor.stride()) for tensor in operands),
            "groups": self.depth // 32,
            "FNUZ": self.is_fnuz,
            "PATH": self.path,
        }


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
def rows_in_use(
    sorted_ids: tl.tensor, first: tl.tensor, tokens: tl.tensor, top_k: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """How many of these sorted rows there are before only padding is left."""
    _, _, real = load_routes(sorted_ids, first + tl.arange(0, ROWS), tokens, top_k)
    return tl.max(tl.where(real, tl.arange(1, ROWS + 1), 0))


@triton.jit
def _rows_of(operand: tl.tuple, outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    return operand[0] + outer * operand[1] + inner * operand[2]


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
def held_activations(
    operands: tl.tuple, outer: tl.tensor, inner: tl.tensor, real: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """On Hopper, whole rows that stay in shared memory for several calls of `expert_product`."""
    return load_activations(_rows_of(operands[0], outer, inner), real, 0, DEPTH)


@triton.jit
def expert_product(
    operands: tl.tuple,
    outer: tl.tensor,
    inner: tl.tensor,
    real: tl.tensor,
    expert: tl.tensor,
    w_row: tl.tensor,
    inside: tl.tensor,
    groups: tl.tensor,
    BLOCK_K: tl.constexpr,
    FNUZ: tl.constexpr,
    PATH: tl.constexpr,
    held: tl.tensor = None,
) -> tl.tensor:
    """The rows a[outer, inner] that are `real` times the rows w[expert, w_row] that are `inside`. Indices are int64."""
    a, a_scale, w, w_scale = operands
    w_row = tl.where(inside, w_row, 0)
    a_rows, w_rows, w_scale_rows = (
        _rows_of(a, outer, inner),
        _rows_of(w, expert, w_row),
        _rows_of(w_scale, expert, w_row),
    )
    if PATH == "hopper":
        total = tl.zeros((w_rows.shape[0], a_rows.shape[0]), tl.float32)
        if held is not None:
            total = tl.dot(load_weights(w_rows, w_scale_rows, w_scale[3], 0, BLOCK_K), held, total)
        else:
            for step in range(groups // (BLOCK_K // 32)):
                weights = load_weights(w_rows, w_scale_rows, w_scale[3], step, BLOCK_K)
                total = tl.dot(weights, load_activations(a_rows, real, step, BLOCK_K), total)
        total = tl.trans(total)
    else:
        GROUPS: tl.constexpr = BLOCK_K // 32
        a_scale_rows = _rows_of(a_scale, outer, inner)
        total = tl.zeros((a_rows.shape[0], w_rows.shape[0]), tl.float32)
        for group in range(0, groups, GROUPS):
            a_codes = _load_columns(a_rows, real, a[3], group * 32, groups * 32, BLOCK_K, 0)
            w_codes = _load_columns(w_rows, inside, w[3], group * 16, groups * 16, BLOCK_K // 2, 0)
            a_scales = _load_columns(a_scale_rows, real, a_scale[3], group, groups, GROUPS, 127)
            w_scales = _load_columns(w_scale_rows, inside, w_scale[3], group, groups, GROUPS, 127)
            if PATH == "scaled":
                total = tl.dot_scaled(a_codes, a_scales, "e4m3", tl.trans(w_codes), w_scales, "e2m1", total)
            else:
                a_values = apply_scales(decode_e4m3(a_codes, FNUZ), a_scales).to(tl.bfloat16)
                w_values = apply_scales(decode_e2m1_pairs(w_codes), w_scales).to(tl.bfloat16)
                total = tl.dot(a_values, tl.trans(w_values), total)
    return total
