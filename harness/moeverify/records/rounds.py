"""The statistics of timings. A round counts as one observation, since calls made back to back err together."""

from collections.abc import Sequence
from enum import StrEnum
from statistics import median

from scipy.stats import binom, mannwhitneyu

Rounds = Sequence[Sequence[float]]

# With fewer, even the extremes are no 95% interval for the median.
LEAST_ROUNDS = 6

_ROUNDS_TO_BE_STABLE = 12
_STABLE_WIDTH = 0.01
# Device events tick about this coarsely, in microseconds.
_RESOLUTION = 0.5
# Half of the 5% that must be caught. Below it lies what differs between runs but not between rounds.
_LEAST_EFFECT = 0.025
_FALSE_ALARM_RATE = 0.01


class Change(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    UNDECIDED = "undecided"


def typical(rounds: Rounds) -> float:
    return median(map(median, rounds))


def interval(rounds: Rounds) -> list[float]:
    """For the median, at 95%, from order statistics: times follow no tidy distribution."""
    ordered = sorted(map(median, rounds))
    outside = max(0, int(binom.ppf(0.025, len(ordered), 0.5)) - 1)
    return [ordered[outside], ordered[-1 - outside]]


def is_stable(rounds: Rounds) -> bool:
    """Whether the interval is narrow, and the later rounds agree with the earlier ones."""
    if len(rounds) < _ROUNDS_TO_BE_STABLE:
        return False
    (low, high), half = interval(rounds), len(rounds) // 2
    drift = abs(typical(rounds[half:]) - typical(rounds[:half]))
    return max(high - low, drift) <= max(_STABLE_WIDTH * typical(rounds), _RESOLUTION)


def least_effect(microseconds: float) -> float:
    return max(_LEAST_EFFECT * microseconds, _RESOLUTION)


def change(base: Rounds, new: Rounds, comparisons: int = 1) -> Change:
    """A change must be shown to exceed the least effect. The false-alarm rate holds for so many comparisons."""
    if min(len(base), len(new)) < LEAST_ROUNDS:
        return Change.UNDECIDED
    before, after = list(map(median, base)), list(map(median, new))
    margin = least_effect(median(before))

    def is_shown(side: str, shift: float) -> bool:
        test = mannwhitneyu(after, [time + shift for time in before], alternative=side)
        return bool(test.pvalue < _FALSE_ALARM_RATE / comparisons)

    if is_shown("greater", margin):
        return Change.SLOWER
    if is_shown("less", -margin):
        return Change.FASTER
    return Change.SAME if is_shown("less", margin) and is_shown("greater", -margin) else Change.UNDECIDED
