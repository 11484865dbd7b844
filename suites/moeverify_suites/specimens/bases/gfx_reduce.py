"""The sum of a token's routes, in forms that only compiled code can run: Gluon and inline assembly for gfx950."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from moeverify_suites.specimens.bases.jit import jit_unspecialised

_COLUMNS = tl.constexpr(256)


@gluon.jit(do_not_specialize=["top_k", "D", "token_stride", "slot_stride", "column_stride"])
def _sum_in_gluon(
    rows: gl.tensor,
    out: gl.tensor,
    top_k: gl.tensor,
    D: gl.tensor,
    token_stride: gl.tensor,
    slot_stride: gl.tensor,
    column_stride: gl.tensor,
    LOAD: gl.constexpr,
    FAULT: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [64], [4], [0])
    token = gl.program_id(0).to(gl.int64)
    columns = gl.program_id(1) * _COLUMNS + gl.arange(0, _COLUMNS, layout)
    staged = gl.allocate_shared_memory(rows.dtype.element_ty, [_COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    total = gl.zeros([_COLUMNS], gl.float32, layout)
    for slot in range(gl.minimum(top_k, 8) if FAULT == "sums eight slots" else top_k):
        start = token * token_stride + gl.cast(slot, gl.int64) * slot_stride
        if FAULT == "offsets in 32 bits":
            row = cdna4.buffer_load(rows, start.to(gl.int32) + columns * column_stride, columns < D)
        elif LOAD == "buffer":
            row = cdna4.buffer_load(rows + start, columns * column_stride, columns < D)
        else:
            cdna4.async_copy.buffer_load_to_shared(staged, rows + start, columns, columns < D)
            cdna4.async_copy.commit_group()
            if FAULT == "does not wait":  # A relaxed load tells the compiler to add no wait of its own.
                row = cdna4.async_copy.load_shared_relaxed(staged, layout)
            else:
                cdna4.async_copy.wait_group(0)
                row = staged.load(layout)
        total += row.to(gl.float32)
    gl.store(out + token * D + columns, total.to(gl.bfloat16), columns < D)


@dataclass(frozen=True)
class GluonReduce:
    # "buffer" into registers, or "async" into LDS.
    load: str
    fault: str = ""

    def __call__(self, route_out: Tensor) -> Tensor:
        tokens, top_k, width = route_out.shape
        # A copy into LDS moves whole, consecutive words.
        rows = route_out.float().contiguous() if self.load == "async" else route_out
        out = torch.empty(tokens, width, dtype=torch.bfloat16, device=rows.device)
        grid = (tokens, triton.cdiv(width, _COLUMNS.value))
        _sum_in_gluon[grid](rows, out, top_k, width, *rows.stride(), self.load, self.fault)
        return out


@jit_unspecialised
def _sum_and_round(
    rows: tl.tensor,
    out: tl.tensor,
    top_k: tl.tensor,
    D: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    column_stride: tl.tensor,
    ROUNDING: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)).to(tl.int64)
    total = tl.zeros([_COLUMNS], tl.float32)
    for slot in range(top_k):
        start = token * token_stride + tl.cast(slot, tl.int64) * slot_stride
        total += tl.load(rows + start + columns * column_stride, columns < D).to(tl.float32)
    bits = tl.inline_asm_elementwise(ROUNDING, "=&v,v", [total], tl.int32, is_pure=True, pack=1)
    tl.store(out + token * D + columns, bits.to(tl.int16).to(tl.bfloat16, bitcast=True), columns < D)


@dataclass(frozen=True)
class AssemblyReduce:
    # It leaves the bf16 of $1 in the low half of $0.
    rounding: str = "v_bfe_u32 $0, $1, 16, 1\nv_add_u32 $0, 0x7fff, $0\nv_add_u32 $0, $0, $1\nv_lshrrev_b32 $0, 16, $0"

    def __call__(self, route_out: Tensor) -> Tensor:
        tokens, top_k, width = route_out.shape
        out = torch.empty(tokens, width, dtype=torch.bfloat16, device=route_out.device)
        grid = (tokens, triton.cdiv(width, _COLUMNS.value))
        _sum_and_round[grid](route_out, out, top_k, width, *route_out.stride(), self.rounding)
        return out
