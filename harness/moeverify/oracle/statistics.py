"""The RMS and bias layer: errors that are each within their bound, but too large or too one-sided together."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from moeverify.oracle.allowed import ElementCheck

FALSE_ALARMS_PER_OUTPUT = 1e-9

# Five tails share that rate: the RMS, and each side of the two biases.
_TAIL = math.log(5 / FALSE_ALARMS_PER_OUTPUT)
# With the drift at its limit, only the noise on one side of it is seen, whose mean is at most this.
_ONE_SIDED_MEAN = 0.5
# Roundings of related values, such as y and 15 y / 16, are not quite independent. Among millions of elements
# that would outweigh the sampling error, so each predicted deviation is taken this much larger.
_DEPENDENCE_MARGIN = 1.25


@dataclass(frozen=True)
class Sampling:
    """Up to `correlated` elements may share one rounding error.

    The errors of a layer's first step spread over many outputs, which hides a small wrong factor from the RMS and the
    bias. So the gain is limited too, where an op says how many independent `sources` its errors have, and how far a
    systematic error of that step may move the gain.
    """

    correlated: int = 1
    sources: float | None = None
    gain_drift: float = 0.0


def effective_count(values: Tensor) -> float:
    """How many values of one size would average out their relative errors as well as these do."""
    shares = (values / values.abs().max()) ** 2
    return float((shares.sum() ** 2 / (shares**2).sum()).nan_to_num(1))


def moments(found: ElementCheck) -> Tensor:
    """Sums over a piece, in the order of Moments' fields."""
    estimate = found.estimate
    error, value = found.actual - estimate.value, estimate.value.nan_to_num()
    counted = (estimate.noise > 0) & error.isfinite()
    # What neither the final rounding nor a systematic error can explain, in predicted deviations.
    unexplained = (error.abs() - found.rounding - estimate.drift).clamp(min=0)
    score = torch.where(counted, unexplained * error.sign() / (_DEPENDENCE_MARGIN * estimate.noise), 0.0)
    weight = torch.where(counted, value / (estimate.noise**2 + found.rounding**2), 0.0)
    of_gain = (value * weight, error.nan_to_num(0, 0, 0) * weight, estimate.drift * weight.abs())
    return torch.stack([term.sum() for term in (counted.double(), score**2, score, score * value.sign(), *of_gain)])


@dataclass(frozen=True)
class Moments:
    count: float = 0.0
    squares: float = 0.0
    total: float = 0.0
    total_away_from_zero: float = 0.0
    # For the least-squares gain: the sums of the reference, the error and the drift, each times reference / variance.
    signal: float = 0.0
    error_along: float = 0.0
    drift_along: float = 0.0

    def plus(self, sums: Sequence[float]) -> "Moments":
        return Moments(*(mine + theirs for mine, theirs in zip(astuple(self), sums, strict=True)))

    @property
    def gain_error(self) -> float:
        return self.error_along / self.signal if self.signal else 0.0

    def gain_limit(self, sampling: Sampling) -> float:
        if not (sampling.sources and self.signal):
            return math.inf
        # The errors' variance relative to the reference's. A requantised reference has errors that lean against it.
        variance = self.count / self.signal
        chance = math.sqrt(2 * _TAIL * variance * (1 / sampling.sources + 1 / self.count))
        return sampling.gain_drift + self.drift_along / self.signal + variance / 2 + chance

    def shares(self, sampling: Sampling) -> tuple[float, float, float]:
        """The RMS, the bias and the gain's error, each over its limit."""
        count, ratio = max(1, self.count), _TAIL / max(1, self.count / sampling.correlated)
        return (
            math.sqrt(self.squares / count / (1 + 2 * math.sqrt(ratio) + 2 * ratio)),
            max(abs(self.total), abs(self.total_away_from_zero)) / count / (_ONE_SIDED_MEAN + math.sqrt(2 * ratio)),
            abs(self.gain_error) / self.gain_limit(sampling),
        )
