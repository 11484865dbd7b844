"""MX quantisation: blocks of 32 elements along the last axis share one E8M0 scale."""

from dataclasses import replace
from enum import Enum

import torch
from torch import Tensor

from moeverify_references.formats import (
    E2M1,
    E8M0_NAN,
    FP32,
    FloatFormat,
    decode,
    decode_e8m0,
    decode_pairs,
    encode,
    pack_nibbles,
    round_to,
)

BLOCK = 32

_FP32_MANTISSA = (1 << 23) - 1


class ScaleRule(Enum):
    ROUND_DOWN = "round_down"
    ROUND_UP = "round_up"
    EVEN = "even"
    CEIL = "ceil"
    FLOOR = "floor"


def scale_codes(amax: Tensor, fmt: FloatFormat, rule: ScaleRule = ScaleRule.ROUND_UP) -> Tensor:
    """The E8M0 code for blocks whose largest magnitude, in fp32, is `amax`.

    As in aiter, it is read from the bits of an fp32 quotient, so any subnormal one rounds up to code 1.
    """
    amax = amax.float()
    top_binade = 2.0**fmt.largest_exponent
    match rule:
        case ScaleRule.ROUND_DOWN:
            codes = _exponent_rounded_down(_fp32_quotient(amax, top_binade))
        case ScaleRule.ROUND_UP:
            codes = _exponent_rounded_up(_fp32_quotient(amax, fmt.largest))
        case ScaleRule.EVEN:
            stepped = (amax.view(torch.int32) + (1 << (22 - fmt.mantissa_bits))) & ~_FP32_MANTISSA
            codes = _exponent_rounded_down(_fp32_quotient(stepped.view(torch.float32), top_binade))
        case ScaleRule.CEIL:
            codes = _exponent_rounded_up(_fp32_quotient(amax, top_binade))
        case ScaleRule.FLOOR:
            codes = _exponent_rounded_down(_fp32_quotient(amax, fmt.largest))
    return torch.where(amax.isfinite(), codes, E8M0_NAN).to(torch.uint8)


def exact_scale_codes(amax: Tensor, fmt: FloatFormat, rule: ScaleRule = ScaleRule.ROUND_UP) -> Tensor:
    """The same rules in real numbers. They differ from `scale_codes` only outside fp32's normal range."""
    amax = amax.float().double()
    # Only the format's precision counts here, so it is given the exponents of fp32.
    dividend = round_to(amax, replace(fmt, bias=FP32.bias)) if rule is ScaleRule.EVEN else amax
    divisor = fmt.largest if rule in (ScaleRule.ROUND_UP, ScaleRule.FLOOR) else 2.0**fmt.largest_exponent
    # For each code, the dividend that would give exactly its scale.
    steps = decode_e8m0(torch.arange(E8M0_NAN, dtype=torch.uint8, device=amax.device)) * divisor
    if rule in (ScaleRule.ROUND_UP, ScaleRule.CEIL):
        found = torch.searchsorted(steps, dividend.contiguous())
    else:
        found = torch.searchsorted(steps[1:], dividend.contiguous(), right=True)
    return torch.where(amax.isfinite(), found, E8M0_NAN).to(torch.uint8)


def quantize(values: Tensor, fmt: FloatFormat, rule: ScaleRule = ScaleRule.ROUND_UP) -> tuple[Tensor, Tensor]:
    """(codes, scales), both uint8. E2M1 codes come packed, two to a byte."""
    if values.shape[-1] % BLOCK:
        raise ValueError(f"the last axis must be a multiple of {BLOCK}, not {values.shape[-1]}")
    blocks = in_blocks(values.double())
    scales = scale_codes(blocks.abs().amax(-1), fmt, rule)
    codes = encode(blocks / decode_e8m0(scales)[..., None], fmt).flatten(-2)
    return (pack_nibbles(codes) if fmt == E2M1 else codes), scales


def dequantize(codes: Tensor, scales: Tensor, fmt: FloatFormat) -> Tensor:
    elements = decode_pairs(codes) if fmt == E2M1 else decode(codes, fmt)
    return (in_blocks(elements) * decode_e8m0(scales)[..., None]).flatten(-2)


def in_blocks(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:-1], values.shape[-1] // BLOCK, BLOCK)


def _fp32_quotient(dividend: Tensor, divisor: float) -> Tensor:
    # In fp32, a GPU would multiply by the reciprocal instead.
    return (dividend.double() / divisor).float()


def _exponent_rounded_down(values: Tensor) -> Tensor:
    return (values.view(torch.int32) >> 23) & 0xFF


def _exponent_rounded_up(values: Tensor) -> Tensor:
    return _exponent_rounded_down(values) + ((values.view(torch.int32) & _FP32_MANTISSA) != 0)
