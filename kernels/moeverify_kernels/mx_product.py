"""The product that both A8W4 stages are built on: gathered MXFP8 rows times one expert's MXFP4 weights."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import is_beyond_int32, require_shape
from moeverify_kernels.hopper import fits_hopper
from moeverify_kernels.minifloats import apply_scales, decode_e2m1_pairs, decode_e4m3
from moeverify_kernels.plans import Plan, fitted_to_hopper, hopper_stage_plan, stage_plan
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


class Routing(NamedTuple):
    """The sorted arrays, as a launch takes them."""

    sorted_ids: Tensor
    gates: Tensor | None
    expert_ids: Tensor
    num_valid_ids: Tensor
    tokens: int
    top_k: int
    sort_block: int
    # What `a` has one row for: "token", "route", or "sorted" row.
    row_of: str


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
        if self.target.is_hopper and fits_hopper(self.w, self.w_scale):
            return "hopper"
        # dot_scaled takes no FNUZ, and Triton 3.6 cannot build it for gfx942 with scales on both sides.
        return "decoded" if self.is_fnuz or self.target.arch == "gfx942" else "scaled"

    def plan(self, rows: int, width: int) -> Plan:
        """The default for tiles of so many rows, and weights of this many."""
        if self.path == "hopper":
            return hopper_stage_plan(rows, self.depth)
        return stage_plan(rows, width, self.depth, self.path == "scaled", self.target.backend)

    def fitted(self, plan: Plan, sort_block: int) -> Plan:
        if sort_block % plan.block_m:
            raise NotImplementedError(f"a tile of {plan.block_m} rows would span two sort blocks of {sort_block}")
        return fitted_to_hopper(plan) if self.path == "hopper" else plan

    def multiply_on_hopper(self, stage: int, *arguments: Any) -> None:
        """Gluon is imported only where it is used."""
        import_module("moeverify_kernels.hopper_stages").multiply(stage, self, *arguments)

    def arguments(self, plan: Plan) -> dict[str, Any]:
        """For `expert_product`. Each operand is its pointer and its three strides."""
        operands = [tensor.view(torch.uint8) for tensor in (self.a, self.a_scale, self.w, self.w_scale)]
        is_far = any(map(is_beyond_int32, (*operands[:2], operands[2][:1], operands[3][:1])))
        return {
            "operands": tuple((tensor, *tensor.stride()) for tensor in operands),
            "groups": self.depth // 32,
            "FNUZ": self.is_fnuz,
            "PATH": self.path,
            "IS_RAGGED": bool(self.depth % plan.block_k),
            "IS_FAR": is_far,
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
def _load_columns(
    start: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    stride: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    PER_GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> tl.tensor:
    """One step's columns of some rows, which are offsets from `start`. An MX block has `PER_GROUP` of them."""
    columns = (group * PER_GROUP + tl.arange(0, GROUPS * PER_GROUP))[None, :]
    pointers = start + (rows[:, None] + columns.to(rows.dtype) * stride)
    if IS_RAGGED:
        inside = columns < groups * PER_GROUP
        values = tl.load(pointers, inside if row_mask is None else row_mask[:, None] & inside, 0)
    else:
        values = tl.load(pointers) if row_mask is None else tl.load(pointers, row_mask[:, None], 0)
    return values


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
    IS_RAGGED: tl.constexpr,
    IS_FAR: tl.constexpr,
) -> tl.tensor:
    """The rows a[outer, inner] that are `real` times the rows w[expert, w_row] that are `inside`.

    Indices come as int64. Unless an operand `IS_FAR`, offsets have 32 bits, which AMD's buffer loads take.
    """
    a, a_scale, w, w_scale = operands
    GROUPS: tl.constexpr = BLOCK_K // 32
    INDEX: tl.constexpr = tl.int64 if IS_FAR else tl.int32
    outer, inner, w_row = outer.to(INDEX), tl.cast(inner, INDEX), tl.where(inside, w_row, 0).to(INDEX)
    a_rows, a_scale_rows = outer * a[1] + inner * a[2], outer * a_scale[1] + inner * a_scale[2]
    w_start, w_scale_start = w[0] + expert * w[1], w_scale[0] + expert * w_scale[1]
    w_rows, w_scale_rows = w_row * w[2], w_row * w_scale[2]
    total = tl.zeros((a_rows.shape[0], w_rows.shape[0]), tl.float32)
    for group in range(0, groups, GROUPS):
        a_codes = _load_columns(a[0], a_rows, real, a[3], group, groups, 32, GROUPS, IS_RAGGED)
        w_codes = _load_columns(w_start, w_rows, None, w[3], group, groups, 16, GROUPS, IS_RAGGED)
        a_scales = _load_columns(a_scale[0], a_scale_rows, real, a_scale[3], group, groups, 1, GROUPS, IS_RAGGED)
        w_scales = _load_columns(w_scale_start, w_scale_rows, None, w_scale[3], group, groups, 1, GROUPS, IS_RAGGED)
        if PATH == "scaled":
            total = tl.dot_scaled(a_codes, a_scales, "e4m3", tl.trans(w_codes), w_scales, "e2m1", total)
        else:
            elements = decode_e4m3(a_codes, FNUZ)
            # Nothing is lost, and gfx942 has no instruction that rounds to bf16.
            a_values = apply_scales(elements, a_scales).to(tl.bfloat16, fp_downcast_rounding="rtz")
            w_values = apply_scales(decode_e2m1_pairs(w_codes), w_scales).to(tl.bfloat16, fp_downcast_rounding="rtz")
            total = tl.dot(a_values, tl.trans(w_values), total)
    return total
