"""The A8W4 product on NVIDIA's Hopper, whose matrix cores take neither FP4 nor block scales.

The activations are decoded to bf16 once, beforehand. The weights are decoded in registers, as the left operand of
the product. Terms may be summed in any order, so within each 128 they are put in the one in which every thread
holds a whole MX block: 16 adjacent bytes, and one scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.minifloats import apply_scales, decode_e4m3

SPAN = 128

_DECODE_ROWS = 16

# Eight FP4 codes to four bf16 pairs. One multiplication copies a nibble to both the sign's place and the lowest
# exponent bits, where it is worth 2**-126 of its value. A scale with that factor folded in could overflow.
_DECODE_WORD = tl.constexpr(
    """{
.reg .b32 upper, pair<4>, unit;
mov.b32 unit, 0x7E807E80;
shr.u32 upper, $8, 8;
and.b32 pair0, $8, 0x000F000F;
and.b32 pair1, $8, 0x00F000F0;
and.b32 pair2, upper, 0x000F000F;
and.b32 pair3, upper, 0x00F000F0;
mul.lo.u32 pair0, pair0, 0x1040;
mul.lo.u32 pair1, pair1, 0x0104;
mul.lo.u32 pair2, pair2, 0x1040;
mul.lo.u32 pair3, pair3, 0x0104;
"""
    + "".join(
        f"""and.b32 pair{j}, pair{j}, 0x81C081C0;
mul.rn.bf16x2 pair{j}, pair{j}, unit;
mul.rn.bf16x2 pair{j}, pair{j}, $9;
mov.b32 {{${2 * j}, ${2 * j + 1}}}, pair{j};
"""
        for j in range(4)
    )
    + "}"
)


def fits_hopper(w: Tensor, depth: int) -> bool:
    """Whether whole spans of each row can be loaded 16 bytes at a time."""
    return w.stride(2) == 1 and not any(size % 16 for size in (*w.stride()[:2], w.data_ptr())) and not depth % SPAN


def decoded_activations(a: Tensor, a_scale: Tensor, depth: int) -> Tensor:
    """bf16 [outer, inner, depth], in the order of `load_weights`."""
    decoded = a.new_empty((*a.shape[:2], depth), dtype=torch.bfloat16)
    rows = len(a) * a.shape[1]
    _decode_activations[(triton.cdiv(rows, _DECODE_ROWS) * (depth // SPAN),)](
        decoded,
        (a.view(torch.uint8), *a.stride()),
        (a_scale.view(torch.uint8), *a_scale.stride()),
        rows,
        a.shape[1],
        depth,
        a.dtype == torch.float8_e4m3fnuz,
        _DECODE_ROWS,
    )
    return decoded


@triton.jit(do_not_specialize=["rows", "inner"])
def _decode_activations(
    decoded: tl.tensor,
    a: tl.tuple,
    a_scale: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    depth: tl.tensor,
    FNUZ: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    spans = depth // 128
    row, span = (tl.program_id(0) // spans * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(0) % spans
    i, j, real = (row // inner).to(tl.int64), (row % inner).to(tl.int64), row < rows
    column = (span * 128 + tl.arange(0, 128)).to(tl.int64)[None, :]
    group = (span * 4 + tl.arange(0, 4)).to(tl.int64)[None, :]
    codes = tl.load(a[0] + i * a[1] + j * a[2] + column * a[3], real, 0)
    scales = tl.load(a_scale[0] + i * a_scale[1] + j * a_scale[2] + group * a_scale[3], real, 0)
    values = apply_scales(decode_e4m3(codes, FNUZ), scales).to(tl.bfloat16)
    # From (block, word, half of the word, nibble) to (word, nibble, block, half).
    values = tl.permute(tl.reshape(values, (ROWS, 4, 4, 2, 4)), (0, 2, 4, 1, 3))
    tl.store(decoded + row.to(tl.int64) * depth + column, tl.reshape(values, (ROWS, 128)), real)


@triton.jit
def _decoded_weights(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """From int32 [rows, K / 8] and E8M0 [rows, K / 32] to bf16 [rows, K]."""
    ROWS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    # The scale in both halves. A plain shift would turn code 0 into zero.
    factors = tl.maximum(scales.to(tl.int32) * 0x00800080, 0x00400040)
    words, factors = tl.broadcast(tl.reshape(words, (ROWS, GROUPS, 4)), factors[:, :, None])
    e = tl.inline_asm_elementwise(
        _DECODE_WORD, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, factors], (tl.bfloat16,) * 8, is_pure=True, pack=1
    )
    low = tl.join(tl.join(e[0], e[4]), tl.join(e[2], e[6]))
    high = tl.join(tl.join(e[1], e[5]), tl.join(e[3], e[7]))
    values = tl.reshape(tl.join(low, high), (ROWS, GROUPS // 4, 4, 16, 2))
    return tl.reshape(tl.permute(values, (0, 1, 3, 2, 4)), (ROWS, GROUPS * 32))


@triton.jit
def load_activations(a_rows: tl.tensor, a_mask: tl.tensor, step: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return tl.trans(tl.load(a_rows[:, None] + tl.arange(0, BLOCK_K)[None, :] + step * BLOCK_K, a_mask[:, None], 0.0))


@triton.jit
def load_weights(
    w_rows: tl.tensor, w_scale_rows: tl.tensor, w_scale_stride: tl.tensor, step: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """`w_rows` point to int32."""
    words = w_rows[:, None] + tl.arange(0, BLOCK_K // 8)[None, :]
    scales = w_scale_rows[:, None] + tl.arange(0, BLOCK_K // 32).to(tl.int64)[None, :] * w_scale_stride
    first_scale = tl.cast(step, tl.int64) * (BLOCK_K // 32) * w_scale_stride
    return _decoded_weights(tl.load(words + step * (BLOCK_K // 8)), tl.load(scales + first_scale))
