"""How an fp32 result becomes the stored bits. It is a value, so that a faulty one can be described and tried."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from moeverify.conventions import Conventions, with_advice
from moeverify.outcome import Cause
from moeverify_references import E2M1, ScaleRule, decode, decode_e8m0, encode
from moeverify_references.formats import (
    BF16,
    DTYPE_OF_FORMAT,
    E8M0_NAN,
    FP32,
    INT8,
    FloatFormat,
    pack_nibbles,
    round_to,
    spacing,
)
from moeverify_references.mx import exact_scale_codes, scale_codes
from moeverify_references.route_out import route_scale_codes

Rounding = Callable[[Tensor, FloatFormat], Tensor]

# The rule of stage 2's buffer of routes. The others are the values of ScaleRule.
ROUTE_OUT_RULE = "route_out"

_FP8_MAXIMA = (448.0, 240.0, 224.0)
_FLOORS = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12, 1e-30)


def truncated(values: Tensor, fmt: FloatFormat) -> Tensor:
    step = spacing(values, fmt)
    return torch.trunc(values.double() / step) * step


def rounded_half_away(values: Tensor, fmt: FloatFormat) -> Tensor:
    step = spacing(values, fmt)
    return torch.trunc(values.double() / step + values.sign() / 2) * step


def overflowed(values: Tensor, fmt: FloatFormat) -> Tensor:
    return torch.where(values.abs() > fmt.largest, values * math.inf, values)


def saturated(values: Tensor, fmt: FloatFormat) -> Tensor:
    return round_to(values, fmt).clamp(-fmt.largest, fmt.largest)


@dataclass(frozen=True)
class Quantizer:
    """Codes have a byte each here, those of E2M1 too."""

    fmt: FloatFormat
    # How many elements share an E8M0 scale, or None if there are no scales.
    block: int | None
    rule: str = "round_up"

    # Only a convention or a fault departs from these.
    largest: float | None = None
    maximum: Callable[[Tensor], Tensor] = lambda amax: amax
    rounding: Rounding = round_to
    mistakes_negative_zero: bool = False
    swaps_nibbles: bool = False

    def under(self, conventions: Conventions) -> Self:
        changed = replace(self, rule=conventions.scales_follow or self.rule)
        if conventions.fp8_largest and self._is_fp8:
            changed = replace(changed, largest=conventions.fp8_largest)
        if conventions.scale_floor:
            changed = replace(changed, maximum=partial(torch.clamp, min=conventions.scale_floor))
        if conventions.ties == "away":
            changed = replace(changed, rounding=rounded_half_away)
        return changed

    def saturating(self) -> Self:
        return replace(self, rounding=lambda x, fmt: self.rounding(x, fmt).clamp(-fmt.largest, fmt.largest))

    def nearest(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """For float64 values: the values and the scales as an operand holds them, and what those decode to."""
        if self.block is None:
            rounded = self.rounded(x)
            return rounded.to(DTYPE_OF_FORMAT[self.fmt]), None, rounded
        scales = self.scale_codes(self.maxima(x.abs()))
        scale = self.per_element(decode_e8m0(scales))
        rounded = self.rounded(x / scale)
        return self.as_stored(rounded), scales, rounded * scale

    def as_stored(self, rounded: Tensor) -> Tensor:
        if self.fmt == INT8:
            return rounded.to(torch.int8)
        codes = encode(rounded, self.fmt)
        return pack_nibbles(codes) if self.fmt == E2M1 else codes.view(DTYPE_OF_FORMAT[self.fmt])

    def decoded(self, values: Tensor, scales: Tensor) -> Tensor:
        """Each element has a byte here."""
        return decode(values, self.fmt) * self.per_element(decode_e8m0(scales))

    def scale_codes(self, amax: Tensor, exactly: bool = False) -> Tensor:
        """For blocks with these largest magnitudes. The rule is worked in fp32, as the reference does, or `exactly`."""
        if self.rule == ROUTE_OUT_RULE:
            return route_scale_codes(self.maximum(amax))
        fmt = replace(self.fmt, largest=self.largest or self.fmt.largest)
        return (exact_scale_codes if exactly else scale_codes)(self.maximum(amax), fmt, ScaleRule(self.rule))

    def maxima(self, magnitudes: Tensor) -> Tensor:
        assert self.block is not None
        return torch.unflatten(magnitudes, -1, (magnitudes.shape[-1] // self.block, self.block)).amax(-1)

    def per_element(self, per_block: Tensor) -> Tensor:
        assert self.block is not None
        return per_block.repeat_interleave(self.block, dim=-1)

    def rounded(self, scaled: Tensor) -> Tensor:
        """The value that is stored for the end of an interval, whose zero may have either sign."""
        rounded = self.rounding(scaled, self.fmt)
        if self.mistakes_negative_zero and self._lacks_negative_zero:
            return rounded.masked_fill((rounded == 0) & (scaled <= 0), math.nan)
        return rounded

    def codes(self, x: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """(codes, which of them the contract fixes). It leaves out FP8 overflow, and a block under a NaN scale."""
        scaled, sign = x.double() / self.per_element(decode_e8m0(scales)), self.fmt.sign_bit
        codes = encode(self.rounding(scaled, self.fmt).copysign(scaled), self.fmt)
        if self.mistakes_negative_zero:
            codes = codes | scaled.signbit().byte() * sign if self._lacks_negative_zero else codes * (codes != sign)
        if self.swaps_nibbles:
            codes = torch.stack((codes[..., 1::2], codes[..., 0::2]), dim=-1).flatten(-2)
        in_range = (round_to(scaled, self.fmt).abs() <= self.fmt.largest) | (self.fmt == E2M1)
        return codes, in_range & self.per_element(scales != E8M0_NAN)

    def faults(self) -> Iterator[tuple[Cause, str, Self]]:
        name = self.fmt.name
        if self.block is not None:
            for words, faulty in self._other_scale_rules():
                yield Cause.SCALE_RULE, words, replace(faulty, rounding=saturated)
            words = "a block's maximum is rounded to bf16"
            yield Cause.NARROW_INTERMEDIATE, words, replace(self, maximum=lambda amax: round_to(amax, BF16))
            twice = replace(self, rounding=lambda x, fmt: round_to(round_to(x, BF16), fmt))
            yield Cause.NARROW_INTERMEDIATE, "elements are rounded to bf16 first", twice
            effect = "keeps its sign, which in FNUZ is NaN" if self._lacks_negative_zero else "loses its sign"
            words = f"a negative value that rounds to zero {effect}"
            yield Cause.SPECIAL_VALUES, words, replace(self, mistakes_negative_zero=True)
        words = f"the result is truncated to {name}, not rounded to nearest"
        yield Cause.TRUNCATION, words, replace(self, rounding=truncated)
        words = f"ties are rounded away from zero in {name}, not to even"
        words = words if self.block is None else self._advising(words, ties="away")
        yield Cause.TIES_AWAY, words, replace(self, rounding=rounded_half_away)
        flushing = replace(self, rounding=lambda x, fmt: round_to(x * (x.abs() >= fmt.least_normal), fmt))
        yield Cause.SPECIAL_VALUES, f"results that are subnormal in {name} are written as zero", flushing
        if self.fmt == E2M1:
            yield Cause.SWAPPED_NIBBLES, "the even element is in the high nibble", replace(self, swaps_nibbles=True)

    def _other_scale_rules(self) -> Iterator[tuple[str, Self]]:
        for rule in ScaleRule:
            if rule.value != self.rule:
                words = self._advising(f"scales follow {rule.value}, not {self.rule}", scales_follow=rule.value)
                yield words, replace(self, rule=rule.value)
        # Route-out's rule has no quotient to get wrong, so these suppose the usual one in its place.
        usual = replace(self, rule="round_up") if self.rule == ROUTE_OUT_RULE else self
        for largest in _FP8_MAXIMA:
            if self._is_fp8 and largest != self.fmt.largest:
                words = f"scales are chosen for a largest value of {largest:g}, not {self.fmt.largest:g}"
                yield self._advising(words, fp8_largest=largest), replace(usual, largest=largest)
        for floor in _FLOORS:
            floored = replace(usual, maximum=partial(torch.clamp, min=floor))
            yield self._advising(f"a block's maximum is taken to be at least {floor:g}", scale_floor=floor), floored
        if usual.rule in ("round_up", "ceil"):
            early = replace(usual, maximum=lambda amax: amax + spacing(amax, FP32) * (amax > 0))
            yield "the scale steps up at a quotient that is a power of two, not only above it", early

    def _advising(self, words: str, **stated: object) -> str:
        """The buffer of routes is aiter's, and has no other conventions."""
        return words if self.rule == ROUTE_OUT_RULE else with_advice(words, **stated)

    @property
    def _is_fp8(self) -> bool:
        return self.fmt not in (E2M1, INT8)

    @property
    def _lacks_negative_zero(self) -> bool:
        return self.fmt.sign_bit in self.fmt.nan_codes
