"""Floating-point formats as data, with exact rounding, decoding and encoding."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

E8M0_BIAS = 127
E8M0_NAN = 255

_FLOAT64_EXPONENT_MASK = 0x7FF << 52


@dataclass(frozen=True)
class FloatFormat:
    """A code that would lie beyond `largest` is Inf or NaN, as in IEEE 754."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: float
    nan_codes: tuple[int, ...] = ()

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return 2.0 ** -(self.mantissa_bits + 1)

    @property
    def largest_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1


E2M1 = FloatFormat("e2m1", 2, 1, bias=1, largest=6.0)
E4M3FN = FloatFormat("e4m3fn", 4, 3, bias=7, largest=448.0, nan_codes=(0x7F, 0xFF))
E4M3FNUZ = FloatFormat("e4m3fnuz", 4, 3, bias=8, largest=240.0, nan_codes=(0x80,))
E5M2 = FloatFormat("e5m2", 5, 2, bias=15, largest=57344.0, nan_codes=(0x7F, 0x7E, 0x7D, 0xFF, 0xFE, 0xFD))
# As a format that has only subnormals, for rounding. Its codes are in two's complement, so `decode` cannot read them.
INT8 = FloatFormat("int8", 0, 7, bias=-6, largest=127.0)
FP16 = FloatFormat("fp16", 5, 10, bias=15, largest=65504.0)
BF16 = FloatFormat("bf16", 8, 7, bias=127, largest=(2 - 2.0**-7) * 2.0**127)
FP32 = FloatFormat("fp32", 8, 23, bias=127, largest=(2 - 2.0**-23) * 2.0**127)

FORMAT_OF_DTYPE = {
    torch.float8_e4m3fn: E4M3FN,
    torch.float8_e4m3fnuz: E4M3FNUZ,
    torch.float8_e5m2: E5M2,
    torch.int8: INT8,
    torch.float16: FP16,
    torch.bfloat16: BF16,
    torch.float32: FP32,
}
DTYPE_OF_FORMAT = {fmt: dtype for dtype, fmt in FORMAT_OF_DTYPE.items()}


def power_of_two(exponents: Tensor) -> Tensor:
    """2**exponents in float64, built from bits because pow and exp2 are not exact on every device."""
    return ((exponents.long() + 1023) << 52).view(torch.float64)


def spacing(values: Tensor, fmt: FloatFormat) -> Tensor:
    """The gap between neighbouring numbers of `fmt` in the binade of each value."""
    binade = (values.double().view(torch.int64) & _FLOAT64_EXPONENT_MASK).view(torch.float64)
    return binade.clamp(fmt.least_normal, 2.0**1000) * 2.0**-fmt.mantissa_bits


def round_to(values: Tensor, fmt: FloatFormat) -> Tensor:
    """Round to nearest, ties to even, with no upper limit. torch's own casts from float64 round twice."""
    gap = spacing(values, fmt)
    return torch.round(values.double() / gap) * gap


def decode(codes: Tensor, fmt: FloatFormat) -> Tensor:
    """The float64 value of each one-byte code."""
    return _values_by_code(fmt, codes.device)[codes.view(torch.uint8).int()]


def encode(values: Tensor, fmt: FloatFormat) -> Tensor:
    """The uint8 code of the nearest value, ties to even. Overflow saturates."""
    magnitude = round_to(values.abs(), fmt).clamp(max=fmt.largest).nan_to_num(0.0)
    ascending = _values_by_code(fmt, values.device)[: fmt.sign_bit].nan_to_num(math.inf)
    codes = torch.searchsorted(ascending, magnitude.contiguous())
    negative = values.signbit()
    if fmt.sign_bit in fmt.nan_codes:  # The code of -0 is taken.
        negative &= codes != 0
    codes = torch.where(negative, codes | fmt.sign_bit, codes)
    if fmt.nan_codes:
        codes = torch.where(values.isnan(), fmt.nan_codes[0], codes)
    return codes.to(torch.uint8)


def decode_e8m0(codes: Tensor) -> Tensor:
    """Code c is 2**(c - 127). Code 0 is not zero, and code 255 is NaN."""
    return _scales_by_code(codes.device)[codes.view(torch.uint8).int()]


def decode_pairs(packed: Tensor) -> Tensor:
    """The float64 values of E2M1 codes that are packed two to a byte."""
    return torch.view_as_real(_pairs_by_byte(packed.device)[packed.view(torch.uint8).int()]).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two codes to a byte along the last axis, the even index in the low nibble."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 0xF, packed >> 4), dim=-1).flatten(-2)


@cache
def _values_by_code(fmt: FloatFormat, device: torch.device) -> Tensor:
    values = [_value_of(code, fmt) for code in range(2 * fmt.sign_bit)]
    return torch.tensor(values, dtype=torch.float64, device=device)


@cache
def _scales_by_code(device: torch.device) -> Tensor:
    codes = torch.arange(256, device=device)
    return torch.where(codes == E8M0_NAN, math.nan, power_of_two(codes - E8M0_BIAS))


@cache
def _pairs_by_byte(device: torch.device) -> Tensor:
    """Each pair is one complex number, because on a GPU torch would gather rows of two with a block of threads each."""
    codes = unpack_nibbles(torch.arange(256, dtype=torch.uint8, device=device)[:, None])
    return torch.view_as_complex(decode(codes, E2M1))


def _value_of(code: int, fmt: FloatFormat) -> float:
    if code in fmt.nan_codes:
        return math.nan
    exponent, mantissa = divmod(code % fmt.sign_bit, 1 << fmt.mantissa_bits)
    significand = mantissa / (1 << fmt.mantissa_bits) + (exponent > 0)
    magnitude = math.ldexp(significand, max(exponent, 1) - fmt.bias)
    if magnitude > fmt.largest:
        magnitude = math.nan if mantissa else math.inf
    return -magnitude if code & fmt.sign_bit else magnitude
