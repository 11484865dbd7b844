"""Decoding A8W4 operands for NVIDIA's Hopper, whose matrix cores take neither FP4 nor block scales.

The activations are decoded to bf16 once, beforehand. The weights are decoded in registers, as the left operand of
the product. Terms may be summed in any order, so within each 128 they are put in the one in which every thread
holds a whole MX block: 16 adjacent bytes, and one scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from moeverify_kernels.minifloats import apply_scales, decode_e4m3

SPAN = 128

_DECODE_ROWS = 16


def _decoding_assembly() -> str:
    """A thread's four words of FP4 codes, $16 to $19, and their scales, $20 to $23, to four bf16 pairs for each.

    One multiplication copies a nibble to both the sign's place and the lowest exponent bits, where it is worth 2**-126
    of its value. That factor is folded into the scale. A scale over 1 would then overflow, so a warp that meets one
    takes a second multiplication.
    """
    spread, rescale, scale = "", "", ""
    for word in range(4):
        spread += f"shr.u32 upper, ${16 + word}, 8; mad.lo.u32 factor{word}, ${20 + word}, 0x00800080, 0x3F003F00;\n"
        # A plain shift would turn code 0 into zero.
        rescale += f"sub.u32 factor{word}, factor{word}, 0x3F003F00; max.u32 factor{word}, factor{word}, 0x00400040;\n"
        for nibble in range(4):
            pair, source = f"pair{4 * nibble + word}", "upper" if nibble > 1 else f"${16 + word}"
            mask, copier = ("0x00F000F0", "0x0104") if nibble % 2 else ("0x000F000F", "0x1040")
            spread += f"and.b32 {pair}, {source}, {mask}; mul.lo.u32 {pair}, {pair}, {copier};\n"
            spread += f"and.b32 {pair}, {pair}, 0x81C081C0;\n"
            rescale += f"mul.rn.bf16x2 {pair}, {pair}, unit;\n"
            scale += f"mul.rn.bf16x2 ${4 * nibble + word}, {pair}, factor{word};\n"
    return f"""{{
.reg .b32 upper, pair<16>, factor<4>, unit, codes;
.reg .pred all_small;
or.b32 codes, $20, $21; or.b32 codes, codes, $22; or.b32 codes, codes, $23;
setp.lt.u32 all_small, codes, 128;
vote.sync.all.pred all_small, all_small, 0xFFFFFFFF;
{spread}
@all_small bra.uni SCALE;
mov.b32 unit, 0x7E807E80;
{rescale}
SCALE:
{scale}
}}"""


_DECODE = tl.constexpr(_decoding_assembly())
_DECODE_OPERANDS = tl.constexpr(",".join(["=r"] * 16 + ["r"] * 8))


def fits_hopper(w: Tensor, w_scale: Tensor) -> bool:
    """Whether the copy engine can fetch the weights, and 32 bits can reach all of an expert's scales."""
    is_aligned = w.stride(2) == 1 and all(size and not size % 16 for size in (*w.stride()[:2], w.data_ptr()))
    return is_aligned and w_scale.shape[1] * w_scale.stride(1) + w_scale.shape[2] * w_scale.stride(2) < 1 << 30


def decoded_activations(a: Tensor, a_scale: Tensor, depth: int) -> Tensor:
    """bf16 [outer * inner, whole spans], in the order of `decoded_weights`, and with zeros past the depth."""
    rows, spans = len(a) * a.shape[1], triton.cdiv(depth, SPAN)
    decoded = a.new_empty((rows, spans * SPAN), dtype=torch.bfloat16)
    _decode_activations[(triton.cdiv(rows, _DECODE_ROWS) * spans,)](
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
    gdc_launch_dependents()
    spans = (depth + 127) // 128
    row, span = (tl.program_id(0) // spans * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(0) % spans
    i, j, real = (row // inner).to(tl.int64), (row % inner).to(tl.int64), row < rows
    column = (span * 128 + tl.arange(0, 128)).to(tl.int64)[None, :]
    group = (span * 4 + tl.arange(0, 4)).to(tl.int64)[None, :]
    codes = tl.load(a[0] + i * a[1] + j * a[2] + column * a[3], real & (column < depth), 0)
    scales = tl.load(a_scale[0] + i * a_scale[1] + j * a_scale[2] + group * a_scale[3], real & (group < depth // 32), 0)
    values = decode_e4m3(codes, True) if FNUZ else codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    values = apply_scales(values, scales).to(tl.bfloat16)
    # From (block, word, half of the word, nibble) to (word, nibble, block, half).
    values = tl.permute(tl.reshape(values, (ROWS, 4, 4, 2, 4)), (0, 2, 4, 1, 3))
    tl.store(decoded + row.to(tl.int64) * spans * 128 + column, tl.reshape(values, (ROWS, 128)), real)


@triton.jit
def decoded_weights(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Half a span: from int32 [rows, 4 blocks, 2] and E8M0 [rows, 4] to bf16 [rows, 64]."""
    codes = scales.to(tl.int32)[:, :, None]
    p = tl.inline_asm_elementwise(_DECODE, _DECODE_OPERANDS, [words, codes], (tl.int32,) * 4, is_pure=True, pack=4)
    pairs = tl.join(tl.join(p[0], p[2]), tl.join(p[1], p[3]))
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.bfloat16,) * 2, is_pure=True, pack=1
    )
    values = tl.reshape(tl.join(low, high), (words.shape[0], 4, 8, 2))
    return tl.reshape(tl.permute(values, (0, 2, 1, 3)), (words.shape[0], 64))
