"""Device functions for FP8, FP4 and E8M0. They work on bits, so any target can handle any flavour."""

import triton
import triton.language as tl


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _decode(
    codes: tl.tensor, SIGN: tl.constexpr, BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    """From uint32, in which a code of so many bits has its sign at bit `SIGN`.

    Moved to fp32's lowest exponent bits, it is off by a constant factor, even if it is subnormal.
    """
    MASK: tl.constexpr = ((1 << (BITS - 1)) - 1) << (23 - MANTISSA_BITS)
    bits = ((codes << (22 + BITS - MANTISSA_BITS - SIGN)) & MASK) | ((codes << (31 - SIGN)) & 0x80000000)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def decode_e4m3(codes: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    codes = codes.to(tl.uint32)
    is_nan = codes == 0x80 if FNUZ else (codes & 0x7F) == 0x7F
    return tl.where(is_nan, float("nan"), _decode(codes, 7, 8, 3, 8 if FNUZ else 7))


@triton.jit
def decode_e2m1_pairs(packed: tl.tensor) -> tl.tensor:
    packed = packed.to(tl.uint32)
    return tl.interleave(_decode(packed, 3, 4, 1, 1), _decode(packed, 7, 4, 1, 1))


@triton.jit
def apply_scales(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Multiply [rows, K] by E8M0 codes [rows, K / the size of a block]."""
    codes = scales.to(tl.int32)
    # A plain shift would turn code 0 into zero and code 255 into infinity.
    bits = tl.where(codes == 255, 0x7FC00000, tl.maximum(codes << 23, 1 << 22))
    blocks = tl.reshape(values, (values.shape[0], scales.shape[1], values.shape[1] // scales.shape[1]))
    return tl.reshape(blocks * bits.to(tl.float32, bitcast=True)[:, :, None], values.shape)


@triton.jit
def _encode_e4m3(values: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """Round to nearest even. The values must be within the format's range."""
    BIAS: tl.constexpr = 8 if FNUZ else 7
    magnitude = tl.abs(values)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
    # In this sum, fp32's last place is the format's least subnormal.
    subnormal = (magnitude + 2.0 ** (21 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:
        codes = tl.where(values != values, 0x80, tl.where(codes == 0, 0, codes | sign))
    else:
        codes = tl.where(values != values, 0x7F, codes | sign)
    return codes.to(tl.uint8)


@triton.jit
def quantize_mxfp8(values: tl.tensor, FNUZ: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(codes [rows, N], scales [rows, N / 32]) under the RoundUp rule."""
    # The largest value is 1.875 * 2**7 in FNUZ and 1.75 * 2**8 in FN.
    TOP_EXPONENT: tl.constexpr = 7 if FNUZ else 8
    TOP_MANTISSA: tl.constexpr = 0x700000 if FNUZ else 0x600000
    blocks = tl.reshape(values, (values.shape[0], values.shape[1] // 32, 32))
    amax = tl.max(tl.abs(blocks).to(tl.int32, bitcast=True), axis=2)
    steps_up = ((amax & 0x7FFFFF) > TOP_MANTISSA).to(tl.int32)
    scales = tl.maximum((amax >> 23) - TOP_EXPONENT + steps_up, tl.minimum(amax, 1))
    codes = _encode_e4m3(blocks * power_of_two(127 - scales)[:, :, None], FNUZ)
    scales = tl.where(amax >= 0x7F800000, 255, scales)
    return tl.reshape(codes, values.shape), scales.to(tl.uint8)


@triton.jit
def quantize_route_out(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(E4M3FN codes [rows, N], scales [rows, N / 8]). A group's largest value is scaled into [128, 256)."""
    groups = tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8))
    amax = tl.max(tl.abs(groups).to(tl.int32, bitcast=True), axis=2)
    scales = tl.maximum((amax >> 23) - 7, tl.minimum(amax, 1))
    codes = _encode_e4m3(groups * power_of_two(127 - scales)[:, :, None], False)
    scales = tl.where(amax >= 0x7F800000, 255, scales)
    return tl.reshape(codes, values.shape), scales.to(tl.uint8)
