"""The device function for a tile of MXFP8 rows times MXFP4 weights."""

import triton
import triton.language as tl

from moeverify_kernels.minifloats import apply_scales, decode_e2m1_pairs, decode_e4m3, power_of_two


@triton.jit
def tile_product(
    a: tl.tuple,
    a_scale: tl.tuple,
    w: tl.tuple,
    w_scale: tl.tuple,
    depth: tl.tensor,
    BLOCK_K: tl.constexpr,
    FNUZ: tl.constexpr,
    SCALES_AFTER: tl.constexpr,
    FAULT: tl.constexpr,
) -> tl.tensor:
    """Each operand is (pointers to its rows, which of them exist, the stride along K)."""
    if FAULT == "drops the K tail":
        depth = tl.where(depth > BLOCK_K, depth // BLOCK_K * BLOCK_K, depth)
    if FAULT == "assumes two K tiles":
        tl.assume(depth > BLOCK_K)
    scale_depth = (depth + BLOCK_K - 1) // BLOCK_K * BLOCK_K if FAULT == "unmasked scale tail" else depth
    total = tl.zeros((a[0].shape[0], w[0].shape[0]), tl.float32)
    for start in range(0, depth, BLOCK_K):
        a_codes = _columns(a, start, depth, BLOCK_K)
        w_codes = _columns(w, start // 2, depth // 2, BLOCK_K // 2)
        a_scales = _columns(a_scale, start // 32, depth // 32, BLOCK_K // 32)
        w_scales = _columns(w_scale, start // 32, scale_depth // 32, BLOCK_K // 32)
        if FAULT == "swaps nibbles":
            w_codes = (w_codes >> 4) | (w_codes << 4)
        if SCALES_AFTER:
            tl.static_assert(BLOCK_K == 32)
            exponents = a_scales.to(tl.int32) + tl.trans(w_scales).to(tl.int32) - 254
            # Lanes that do not exist have two codes of 0, whose product fp32 cannot hold.
            total += _unscaled_product(a_codes, w_codes, FNUZ) * power_of_two(tl.maximum(exponents, -127))
        else:
            narrow: tl.constexpr = tl.float16 if FAULT == "decodes to fp16" else tl.bfloat16
            a_values = apply_scales(decode_e4m3(a_codes, FNUZ and FAULT != "reads FNUZ as FN"), a_scales)
            w_values = apply_scales(decode_e2m1_pairs(w_codes), w_scales)
            total = tl.dot(a_values.to(narrow), tl.trans(w_values.to(narrow)), total)
    return total


@triton.jit
def _unscaled_product(a_codes: tl.tensor, w_codes: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    w_values = tl.trans(decode_e2m1_pairs(w_codes))
    if FNUZ:  # Not every target has this type, and fp16 holds all of its values.
        product = tl.dot(decode_e4m3(a_codes, True).to(tl.float16), w_values.to(tl.float16))
    else:
        product = tl.dot(a_codes.to(tl.float8e4nv, bitcast=True), w_values.to(tl.float8e4nv))
    return product


@triton.jit
def _columns(operand: tl.tuple, start: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    rows, exists, stride = operand
    columns = (start + tl.arange(0, WIDTH)).to(tl.int64)[None, :]
    return tl.load(rows[:, None] + columns * stride, exists[:, None] & (columns < end), 0)
