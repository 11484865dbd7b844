"""Quantisation to MXFP8 or MXFP4. Scales are found on bits, so no division or flushed subnormal can move one."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.minifloats import power_of_two

_SCALE_RULES = ("round_up", "round_down", "even", "ceil")
_ROWS = 16
_COLUMNS = 256


class _Format(NamedTuple):
    bits: int
    mantissa_bits: int
    bias: int
    largest: float
    has_negative_zero: bool = True


_E2M1 = _Format(4, 1, 1, 6.0)
_FP8 = {torch.float8_e4m3fn: _Format(8, 3, 7, 448.0), torch.float8_e4m3fnuz: _Format(8, 3, 8, 240.0, False)}


def moe_quantize(
    x: Tensor, mx_format: str = "mxfp8", scale_rule: str = "round_up", fnuz: bool = False
) -> tuple[Tensor, Tensor]:
    """(values, uint8 scales [T, K / 32]). MXFP8 is [T, K] in E4M3FN or FNUZ, and MXFP4 is uint8 [T, K / 2].

    Overflow saturates. A block with Inf or NaN gets the scale 255.
    """
    _check(x, mx_format, scale_rule)
    fp8_dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
    fmt = _E2M1 if mx_format == "mxfp4" else _FP8[fp8_dtype]
    tokens, width = x.shape
    values = x.new_empty((tokens, width * fmt.bits // 8), dtype=torch.uint8)
    scales = values.new_empty((tokens, width // 32))
    # Every rule is a quotient's exponent, rounded down or up. The divisor is the largest value or its binade.
    top = math.frexp(fmt.largest)[1] - 1
    divisor = fmt.largest if scale_rule == "round_up" else 2.0**top
    if x.numel():
        _quantize[(triton.cdiv(tokens, _ROWS) * triton.cdiv(width, _COLUMNS),)](
            values,
            scales,
            x,
            *x.stride(),
            tokens,
            width,
            RULE=scale_rule,
            TOP=top,
            DIVISOR_MANTISSA=int((divisor / 2**top - 1) * 2**23),
            HALF_DIVISOR=int(divisor / 2),
            **{name.upper(): value for name, value in fmt._asdict().items()},
            ROWS=_ROWS,
            COLUMNS=_COLUMNS,
        )
    return values if fmt is _E2M1 else values.view(fp8_dtype), scales


moe_quantize.__dict__["moeverify"] = {"op": "quantize", "deterministic": True, "accepts": ["scale_extremes"]}


def _check(x: Tensor, mx_format: str, scale_rule: str) -> None:
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"x must be bfloat16, float16 or float32, not {x.dtype}")
    if x.dim() != 2 or x.shape[1] % 32:
        raise ValueError(f"x must be [T, K] with K a multiple of 32, not {list(x.shape)}")
    for name, value, choices in (
        ("mx_format", mx_format, ("mxfp8", "mxfp4")),
        ("scale_rule", scale_rule, _SCALE_RULES),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")


@triton.jit
def _scale_codes(
    amax: tl.tensor,
    RULE: tl.constexpr,
    TOP: tl.constexpr,
    DIVISOR_MANTISSA: tl.constexpr,
    HALF_DIVISOR: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
) -> tl.tensor:
    """`amax` holds fp32 bits."""
    amax = tl.minimum(amax, 0x7F800000)
    if RULE == "even":
        amax += 1 << (22 - MANTISSA_BITS)
        codes = tl.maximum((amax >> 23) - TOP, 0)
    elif RULE == "round_down":
        # In this binade the quotient is subnormal and loses a bit, so the very largest rounds up to a normal one.
        codes = tl.maximum(((amax + ((amax >> 23) == TOP).to(tl.int32)) >> 23) - TOP, 0)
    else:
        steps_up = ((amax & 0x7FFFFF) > DIVISOR_MANTISSA).to(tl.int32)
        # A subnormal quotient gives 1, unless it rounds to zero.
        codes = tl.maximum((amax >> 23) - TOP + steps_up, (amax > HALF_DIVISOR).to(tl.int32))
    return tl.where(amax >= 0x7F800000, 255, codes)


@triton.jit
def _encode(
    values: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    LARGEST: tl.constexpr,
    HAS_NEGATIVE_ZERO: tl.constexpr,
) -> tl.tensor:
    """Saturate, and round to nearest even."""
    CUT: tl.constexpr = 23 - MANTISSA_BITS
    magnitude = tl.where(tl.abs(values) < LARGEST, tl.abs(values), LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + ((1 << (CUT - 1)) - 1) + ((bits >> CUT) & 1)) >> CUT) - ((127 - BIAS) << MANTISSA_BITS)
    # In this sum, fp32's last place is the format's least subnormal.
    subnormal = (magnitude + 2.0 ** (CUT + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal)
    signed = codes | ((values.to(tl.int32, bitcast=True) >> 31) & (1 << (BITS - 1)))
    if not HAS_NEGATIVE_ZERO:
        signed = tl.where(codes == 0, 0, signed)
    return signed


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    values: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    RULE: tl.constexpr,
    TOP: tl.constexpr,
    DIVISOR_MANTISSA: tl.constexpr,
    HALF_DIVISOR: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    LARGEST: tl.constexpr,
    HAS_NEGATIVE_ZERO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = (width + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) % tiles
    row = (tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    inside = (row < tokens) & (column < width)
    loaded = tl.load(x + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32)
    blocks = tl.reshape(loaded, (ROWS, COLUMNS // 32, 32))

    amax = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=2)
    scale = _scale_codes(amax, RULE, TOP, DIVISOR_MANTISSA, HALF_DIVISOR, MANTISSA_BITS)
    group = (tile * (COLUMNS // 32) + tl.arange(0, COLUMNS // 32))[None, :]
    tl.store(scales + row * (width // 32) + group, scale.to(tl.uint8), (row < tokens) & (group < width // 32))

    scaled = blocks * power_of_two(127 - tl.minimum(scale, 253))[:, :, None]
    codes = _encode(scaled, BITS, MANTISSA_BITS, BIAS, LARGEST, HAS_NEGATIVE_ZERO)
    if BITS == 4:
        even, odd = tl.split(tl.reshape(codes, (ROWS, COLUMNS // 2, 2)))
        pair = (tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
        packed = (even | (odd << 4)).to(tl.uint8)
        tl.store(values + row * (width // 2) + pair, packed, (row < tokens) & (pair < width // 2))
    else:
        tl.store(values + row * width + column, tl.reshape(codes, (ROWS, COLUMNS)).to(tl.uint8), inside)
