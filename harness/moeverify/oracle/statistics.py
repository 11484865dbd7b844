"""The RMS and bias layer: errors that are each within their bound, but too large or too one-sided together."""

import math
from dataclasses import dataclass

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


def moments(found: ElementCheck) -> Tensor:
    """Sums over a piece, in the order of Moments' fields."""
    estimate = found.estimate
    error = found.actual - estimate.value
    counted = (estimate.noise > 0) & error.isfinite()
    # What neither the final rounding nor a systematic error can explain, in predicted deviations.
    unexplained = (error.abs() - found.rounding - estimate.drift).clamp(min=0)
    score = torch.where(counted, unexplained * error.sign() / (_DEPENDENCE_MARGIN * estimate.noise), 0.0)
    outward = score * estimate.value.nan_to_num().sign()
    return torch.stack((counted.sum().double(), score.square().sum(), score.sum(), outward.sum()))


@dataclass(frozen=True)
class Moments:
    count: float
    squares: float
    total: float
    total_away_from_zero: float

    def rms_share(self, correlated: int) -> float:
        """The RMS over its limit. Up to `correlated` elements may share one rounding error."""
        ratio = _TAIL / self._independent(correlated)
        return math.sqrt(self.squares / max(1, self.count) / (1 + 2 * math.sqrt(ratio) + 2 * ratio))

    def bias_share(self, correlated: int) -> float:
        mean = max(abs(self.total), abs(self.total_away_from_zero)) / max(1, self.count)
        return mean / (_ONE_SIDED_MEAN + math.sqrt(2 * _TAIL / self._independent(correlated)))

    def _independent(self, correlated: int) -> float:
        return max(1, self.count / correlated)
