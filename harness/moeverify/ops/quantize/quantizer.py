"""A quantiser as a value, so that a faulty one can be described and tried."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.ops.narrowing import rounded_half_away, truncated
from moeverify_references import E2M1, ScaleRule, decode_e8m0, encode
from moeverify_references.formats import BF16, E8M0_NAN, FP32, FloatFormat, round_to, spacing
from moeverify_references.mx import exact_scale_codes, in_blocks, scale_codes

_FP8_MAXIMA = (448.0, 240.0, 224.0)
_FLOORS = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12)


@dataclass(frozen=True)
class Quantizer:
    """Codes have a byte each here, those of E2M1 too. Only a hypothesis departs from the defaults."""

    fmt: FloatFormat
    rule: ScaleRule = ScaleRule.ROUND_UP
    largest: float | None = None
    maximum: Callable[[Tensor], Tensor] = lambda amax: amax
    rounding: Callable[[Tensor, FloatFormat], Tensor] = round_to
    stored: Callable[[Tensor, Tensor], Tensor] = lambda codes, scaled: codes

    def scales(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rule worked in fp32, as the reference does, and exactly. The contract allows a block either."""
        amax = self.maximum(in_blocks(x.double()).abs().amax(-1))
        fmt = replace(self.fmt, largest=self.largest or self.fmt.largest)
        return scale_codes(amax, fmt, self.rule), exact_scale_codes(amax, fmt, self.rule)

    def codes(self, x: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """(codes, which of them the contract fixes). It leaves out FP8 overflow, and a block under a NaN scale."""
        scaled = in_blocks(x.double()) / decode_e8m0(scales)[..., None]
        rounded = self.rounding(scaled, self.fmt).copysign(scaled)
        in_range = (round_to(scaled, self.fmt).abs() <= self.fmt.largest) | (self.fmt == E2M1)
        fixed = in_range & (scales != E8M0_NAN)[..., None]
        return self.stored(encode(rounded, self.fmt), scaled).flatten(-2), fixed.flatten(-2)

    def mistakes(self) -> Iterator[tuple[Cause, str, "Quantizer"]]:
        sign = self.fmt.sign_bit
        for rule in ScaleRule:
            if rule is not self.rule:
                yield Cause.SCALE_RULE, f"scales follow {rule.value}, not {self.rule.value}", replace(self, rule=rule)
        for largest in _FP8_MAXIMA if self.fmt != E2M1 else ():
            if largest != self.fmt.largest:
                words = f"scales are chosen for a largest value of {largest:g}, not {self.fmt.largest:g}"
                yield Cause.SCALE_RULE, words, replace(self, largest=largest)
        for floor in _FLOORS:
            words = f"a block's maximum is taken to be at least {floor:g}"
            yield Cause.SCALE_RULE, words, replace(self, maximum=_at_least(floor))
        if self.rule in (ScaleRule.ROUND_UP, ScaleRule.CEIL):
            words = "the scale steps up at a quotient that is a power of two, not only above it"
            yield Cause.SCALE_RULE, words, replace(self, maximum=lambda amax: amax + spacing(amax, FP32) * (amax > 0))
        words = "a block's maximum is rounded to bf16"
        yield Cause.NARROW_INTERMEDIATE, words, replace(self, maximum=lambda amax: round_to(amax, BF16))
        words = "elements are rounded to bf16 first"
        yield Cause.NARROW_INTERMEDIATE, words, replace(self, rounding=lambda x, fmt: round_to(round_to(x, BF16), fmt))
        yield Cause.TIES_AWAY, "ties are rounded away from zero, not to even", replace(self, rounding=rounded_half_away)
        yield Cause.TRUNCATION, "elements are truncated, not rounded to nearest", replace(self, rounding=truncated)
        if sign in self.fmt.nan_codes:
            words = "a negative value that rounds to zero keeps its sign, which in FNUZ is NaN"
            yield Cause.SPECIAL_VALUES, words, replace(self, stored=lambda codes, x: codes | x.signbit().byte() * sign)
        else:
            words = "a negative value that rounds to zero loses its sign"
            yield Cause.SPECIAL_VALUES, words, replace(self, stored=lambda codes, x: codes * (codes != sign))
        if self.fmt == E2M1:
            words = "the even element is in the high nibble"
            yield Cause.SWAPPED_NIBBLES, words, replace(self, stored=lambda codes, x: _pairs_swapped(codes))


def _at_least(floor: float) -> Callable[[Tensor], Tensor]:
    return lambda amax: amax.clamp(min=floor)


def _pairs_swapped(codes: Tensor) -> Tensor:
    return torch.stack((codes[..., 1::2], codes[..., 0::2]), dim=-1).flatten(-2)
