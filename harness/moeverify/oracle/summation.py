"""How far a permitted summation may be from the exact sum."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from moeverify.architectures import FP32_FRACTION_BITS, Accumulator
from moeverify.declaration import Declaration
from moeverify.formats import format_named
from moeverify.oracle.estimate import Estimate
from moeverify_references.formats import FP32, FloatFormat

# A gate, a bias, a scale and the products themselves may each cost one more fp32 rounding.
_EPILOGUE_ROUNDINGS = 4
# Sums of whole quanta are exact below 2**24. Two bits are left for how a matrix core aligns its terms.
_EXACT_BITS = 22
# No tile sums fewer terms than this before it adds them to the output.
LEAST_PARTIAL_SUM = 16
# The K of one FP8 matrix instruction.
_FP8_INSTRUCTION_TERMS = 32
# TF32 keeps 10 fraction bits of each operand, by truncation at worst.
_TF32_CUT = 2.0**-10


@dataclass(frozen=True)
class Numerics:
    """What the kernel states and what the device does."""

    accumulator: Accumulator
    tf32: bool
    accumulates_in_output: bool = False
    extra_roundings: int = 0
    # After how many terms an FP8 instruction's accumulator is added to an fp32 one, if `for_formats` found such a step.
    promoted_every: float | None = None

    @staticmethod
    def of(declared: Declaration, accumulator: Accumulator, tf32: bool) -> "Numerics":
        if "fp32_sums" in declared.promises:
            accumulator, tf32 = replace(accumulator, fp8_kept_bits=FP32_FRACTION_BITS), False
        return Numerics(accumulator, tf32, declared.accumulate == "output", declared.extra_roundings)

    def for_formats(self, names: Iterable[str]) -> "Numerics":
        """With what the operands' formats permit. An FP8 instruction takes no operand that is wider."""
        periods = [format_named(name).promoted_every or 0 for name in names]
        return replace(self, promoted_every=min(periods, default=0) or None)

    @property
    def is_relaxed(self) -> bool:
        return self.accumulates_in_output or self.extra_roundings > 0

    @property
    def chains_fp8_sums(self) -> bool:
        """Whether one narrow FP8 instruction may begin from another's result."""
        is_narrow = self.accumulator.fp8_kept_bits < FP32_FRACTION_BITS
        return is_narrow and (self.promoted_every or 0) > _FP8_INSTRUCTION_TERMS


@dataclass(frozen=True)
class Sums:
    """For each element, of its terms: their sum, the sum of their magnitudes and of their squares.

    `count` is how many there are, and `quantum` a power of two that divides them all, or 0 if none is known.
    """

    value: Tensor
    magnitude: Tensor
    energy: Tensor
    count: Tensor
    quantum: Tensor

    @staticmethod
    def of_product(left: Tensor, right: Tensor, quantum: Tensor) -> "Sums":
        value = left @ right
        count = value.new_full((), left.shape[-1]).expand(*value.shape[:-1], 1)
        magnitude, energy = left.abs() @ right.abs(), left.square() @ right.square()
        return Sums(value, magnitude, energy, count, quantum.expand(*value.shape[:-1], quantum.shape[-1]))

    @staticmethod
    def of_rows(terms: Tensor, quantum: Tensor) -> "Sums":
        """One sum for each row, as a column."""
        value, magnitude, energy = (each.sum(1, keepdim=True) for each in (terms, terms.abs(), terms.square()))
        return Sums(value, magnitude, energy, torch.full_like(value, terms.shape[1]), quantum.expand(len(value), 1))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def rows(self, rows: Tensor) -> Self:
        """All axes but the last count as one."""
        return type(self)(*(getattr(self, field.name).flatten(0, -2)[rows] for field in fields(self)))

    def times(self, factor: Tensor) -> "Sums":
        """For exact data, each factor must be a power of two."""
        size = factor.abs()
        return Sums(self.value * factor, self.magnitude * size, self.energy * size**2, self.count, self.quantum * size)

    def plus(self, term: Tensor, quantum: Tensor) -> "Sums":
        common = torch.where(self.quantum > 0, torch.minimum(self.quantum, quantum), 0.0)
        return Sums(self.value + term, self.magnitude + term.abs(), self.energy + term**2, self.count + 1, common)

    def inexact_magnitude(self, bits: int = _EXACT_BITS) -> Tensor:
        """The magnitude, but 0 where every partial sum in every order fits in `bits` bits."""
        return torch.where(self.magnitude <= self.quantum * 2.0**bits, 0.0, self.magnitude)

    def in_fp8(self, numerics: "Numerics") -> Self:
        """A sum that is exact in fp32 need not be so in an FP8 instruction."""
        kept_bits = min(numerics.accumulator.fp8_kept_bits, FP32_FRACTION_BITS)
        return replace(self, quantum=self.quantum * (self.inexact_magnitude(kept_bits) == 0))

    def likely_partial_sum(self) -> Tensor:
        """Terms of random signs wander about two deviations from their way to the sum."""
        return torch.minimum(self.magnitude, self.value.abs() + 2 * self.energy.sqrt())


def summed_in_fp32(sums: Sums, accumulator: Accumulator, terms_are_adjacent: bool) -> Estimate:
    """fp32 accumulation in any order. Terms that are not adjacent may each be alone in a matrix core's group."""
    roundings = sums.count + _EPILOGUE_ROUNDINGS
    cuts = torch.zeros_like(roundings)
    if accumulator.group > 1:
        groups = (sums.count / accumulator.group).ceil() if terms_are_adjacent else sums.count
        # Each term and each group's running sum is cut when aligned, and each group's result is truncated.
        cuts = (sums.count + groups) * 2.0 ** (FP32_FRACTION_BITS + 1 - accumulator.kept_bits) + 2 * groups
    # n errors of u each compound to less than e**(n u) - 1.
    relative = torch.expm1(torch.maximum(roundings, cuts + _EPILOGUE_ROUNDINGS) * FP32.unit_roundoff)
    magnitude = sums.inexact_magnitude()
    # A matrix core may flush each subnormal term or partial sum to zero.
    underflow = (magnitude > 0) * (roundings * FP32.least_normal)
    return Estimate.exactly(sums.value).widened(
        relative * magnitude + underflow,
        # Cuts all go one way, by half a unit on average. Roundings are uniform, with a variance of a third.
        drift=cuts / 2 * FP32.unit_roundoff * sums.likely_partial_sum() + underflow,
        noise=(roundings / 3).sqrt() * FP32.unit_roundoff * magnitude,
    )


def with_fp8_instructions(estimate: Estimate, sums: Sums, numerics: Numerics) -> Estimate:
    """Allow the terms to be summed by FP8 instructions, which keep fewer bits than fp32, between promotions.

    An instruction cuts its terms and the running sum relative to the largest of them, and then cuts its result.
    """
    kept_bits, terms = numerics.accumulator.fp8_kept_bits, _FP8_INSTRUCTION_TERMS
    if numerics.promoted_every is None or kept_bits >= FP32_FRACTION_BITS:
        return estimate
    cut, magnitude = 2.0**-kept_bits, sums.inexact_magnitude()
    # By Cauchy-Schwarz, this is at least the sum over instructions of each one's largest term.
    largest_terms = torch.minimum(magnitude, (sums.energy * (sums.count / terms).ceil()).sqrt())
    bound, drift = cut * ((terms + 1) * largest_terms + magnitude), 2 * cut * sums.value.abs()
    noise = cut * math.sqrt(terms / 3) * sums.energy.sqrt()
    if numerics.chains_fp8_sums:
        # Each further instruction before a promotion begins from a running sum that may dwarf its terms.
        chained = (sums.count.clamp(max=numerics.promoted_every) / terms).ceil() - 1
        magnitude, running = sums.inexact_magnitude(kept_bits), sums.likely_partial_sum()
        bound = bound + (terms + 2) * chained * cut * magnitude
        # Cuts go towards zero, by half a unit on average. Those of terms cancel, as far as the terms' signs do.
        one_sided = (sums.value.abs() / sums.magnitude).nan_to_num(0)
        drift = drift + chained * (terms * one_sided + 1) * cut / 2 * running
        noise = torch.hypot(noise, cut * (terms * chained / 3).sqrt() * running)
    return estimate.widened(bound, drift, noise)


def with_tf32(estimate: Estimate, sums: Sums, cut_operands: int) -> Estimate:
    cut = cut_operands * _TF32_CUT
    noise = _TF32_CUT * sums.energy.sqrt() / 2
    return estimate.widened(cut * sums.magnitude, drift=cut / 2 * sums.value.abs(), noise=noise)


def with_narrow_roundings(estimate: Estimate, sums: Sums, roundings: Tensor | int, fmt: FloatFormat) -> Estimate:
    """Allow partial sums to be rounded to `fmt` so many times."""
    if isinstance(roundings, int) and not roundings:
        return estimate
    count = roundings * torch.ones_like(sums.count)
    magnitude = sums.inexact_magnitude(fmt.mantissa_bits + 1)
    underflow = (magnitude > 0) * count * fmt.least_normal * fmt.unit_roundoff
    # Once the sum is large, whole addends are rounded away, so the error can be systematic.
    return estimate.widened(
        torch.expm1(count * fmt.unit_roundoff) * magnitude + underflow,
        drift=count / 2 * fmt.unit_roundoff * sums.value.abs() + underflow,
        noise=count.sqrt() * fmt.unit_roundoff * sums.likely_partial_sum(),
    )


def declared_roundings(sums: Sums, numerics: Numerics) -> Tensor | int:
    """How often a kernel with these numerics may round one sum to its output dtype before the end."""
    if not numerics.accumulates_in_output:
        return numerics.extra_roundings
    return (sums.count / LEAST_PARTIAL_SUM).ceil() + 1 + numerics.extra_roundings
