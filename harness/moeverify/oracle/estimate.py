"""An exact value together with how far a correct kernel may be from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from moeverify_references.formats import FloatFormat, round_to

# A sub-Gaussian error passes so many deviations with a chance below 10**-10.
LIKELY_DEVIATIONS = 7


@dataclass(frozen=True)
class Estimate:
    """Every permitted path lands in [low, high].

    The likely error is smaller: a systematic part of at most `drift`, and a random part whose standard
    deviation is at most `noise`. All five are float64 tensors of one shape.
    """

    value: Tensor
    low: Tensor
    high: Tensor
    drift: Tensor
    noise: Tensor

    @staticmethod
    def exactly(value: Tensor) -> "Estimate":
        zero = value.new_zeros(()).expand_as(value)
        return Estimate(value, value, value, zero, zero)

    @staticmethod
    def joined(parts: Sequence["Estimate"], axis: int) -> "Estimate":
        return Estimate(*(torch.cat([getattr(part, field.name) for part in parts], axis) for field in fields(Estimate)))

    @property
    def radius(self) -> Tensor:
        return torch.maximum(self.high - self.value, self.value - self.low)

    @property
    def largest(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    @property
    def least(self) -> Tensor:
        """The least magnitude in the interval."""
        return torch.maximum(self.low, -self.high).clamp(min=0)

    def rows(self, rows: Tensor) -> "Estimate":
        return Estimate(*(getattr(self, field.name)[rows] for field in fields(self)))

    def columns(self, columns: slice | Tensor) -> "Estimate":
        return Estimate(*(getattr(self, field.name)[:, columns] for field in fields(self)))

    def widened(self, bound: Tensor, drift: Tensor | None = None, noise: Tensor | None = None) -> "Estimate":
        """Allow one more error of at most `bound`. Unless told better, all of it may be systematic."""
        return Estimate(
            self.value,
            self.low - bound,
            self.high + bound,
            self.drift + (bound if drift is None else torch.minimum(drift, bound)),
            self.noise if noise is None else torch.hypot(self.noise, torch.minimum(noise, bound)),
        )

    def maybe_shifted(self, shift: Tensor) -> "Estimate":
        """Allow a known error, or none."""
        low, high = self.low + shift.clamp(max=0), self.high + shift.clamp(min=0)
        return Estimate(self.value, low, high, self.drift + shift.abs(), self.noise)

    def maybe_rounded(self, fmt: FloatFormat) -> "Estimate":
        """Allow one rounding to nearest even, or none."""
        error = round_to(self.value, fmt) - self.value
        return self.maybe_stored(round_to(self.low, fmt), round_to(self.high, fmt), error)

    def rounded(self, times: int, fmt: FloatFormat) -> "Estimate":
        """Allow so many roundings of it, or of factors that it is the product of."""
        if not times:
            return self
        unit = fmt.unit_roundoff
        underflow = (self.largest > 0) * (times * unit * fmt.least_normal)
        noise = math.sqrt(times / 3) * unit * (self.value.abs() + self.drift)
        return self.widened(math.expm1(times * unit) * self.largest + underflow, underflow, noise)

    def likely(self) -> "Estimate":
        """For random data: the interval, without what only a chance below 10**-10 would reach."""
        reach = self.drift + LIKELY_DEVIATIONS * self.noise
        return replace(self, low=self.low.maximum(self.value - reach), high=self.high.minimum(self.value + reach))

    def maybe_stored(self, low: Tensor, high: Tensor, error: Tensor) -> "Estimate":
        """Allow a rounding that takes the ends to `low` and `high` and moves the value by `error`, or none."""
        # An error that pushes the value over a midpoint can count twice.
        drift, noise = 2 * self.drift, torch.hypot(2 * self.noise, error)
        return Estimate(self.value, torch.minimum(self.low, low), torch.maximum(self.high, high), drift, noise)

    def through(self, nondecreasing: Callable[[Tensor], Tensor]) -> "Estimate":
        """The ends map to the ends. Drift and noise grow by the steeper of the two secants from the value."""
        value, low, high = nondecreasing(self.value), nondecreasing(self.low), nondecreasing(self.high)
        steepest = torch.maximum(
            _ratio(high - value, self.high - self.value), _ratio(value - low, self.value - self.low)
        )
        return Estimate(value, low, high, steepest * self.drift, steepest * self.noise)

    def through_any(self, function: Callable[[Tensor], Tensor]) -> "Estimate":
        """For a function that may fall or jump. The caller must allow for an extremum inside the interval."""
        value, *ends = map(function, (self.value, self.low, self.high))
        slopes = (
            _ratio((ends[0] - value).abs(), self.value - self.low),
            _ratio((ends[1] - value).abs(), self.high - self.value),
        )
        # Across a jump, no error is larger than the jump.
        most, steepest = torch.maximum(*((end - value).abs() for end in ends)), torch.maximum(*slopes)
        low, high = value.minimum(torch.minimum(*ends)), value.maximum(torch.maximum(*ends))
        return Estimate(value, low, high, most.minimum(steepest * self.drift), most.minimum(steepest * self.noise))

    def transposed(self) -> "Estimate":
        return Estimate(*(getattr(self, field.name).T for field in fields(self)))

    def __mul__(self, other: "Estimate") -> "Estimate":
        a, b, c, d = (mine * theirs for mine in (self.low, self.high) for theirs in (other.low, other.high))
        # The factors' errors may share a cause, so they add in full.
        return Estimate(
            self.value * other.value,
            torch.minimum(torch.minimum(a, b), torch.minimum(c, d)),
            torch.maximum(torch.maximum(a, b), torch.maximum(c, d)),
            self.drift * other.largest + other.drift * self.largest,
            self.noise * other.largest + other.noise * self.largest,
        )


def _ratio(rise: Tensor, run: Tensor) -> Tensor:
    return torch.where(run > 0, rise / run, 0.0)
