"""Sampling several launches in interleaved rounds, until their times are stable or the budget is spent."""

from collections.abc import Callable, Sequence
from typing import Protocol

from moeverify.records.rounds import LEAST_ROUNDS, is_stable
from moeverify.records.timing import Ceilings

Launch = Callable[[], object]
# Makes so many calls, and returns the microseconds of each.
Batch = Callable[[int], list[float]]

_CALLS_PER_ROUND = 5
_MOST_MICROSECONDS_PER_ROUND = 50_000
_MOST_ROUNDS = 200
# Shares of the budget. A device's clocks rise when it wakes, and fall again as it heats.
_WARM_UP = 0.1
_LEAST_SPENT = 0.3


class Stopwatch(Protocol):
    """All that timing asks of a device."""

    def now(self) -> float:
        """The host's clock, in seconds."""

    def captured(self, launch: Launch) -> Launch:
        """The same work as a graph's replay. If this raises, the process is fit for nothing more."""

    def measure(self, launch: Launch, calls: int) -> list[float]:
        """The microseconds of each call, on a cold cache."""

    def ceilings(self) -> Ceilings: ...


def sample(batches: Sequence[Batch], now: Callable[[], float], seconds_each: float) -> list[list[list[float]]]:
    """The rounds of each batch. All get the same number, so that drift affects them alike."""
    began, budget = now(), seconds_each * len(batches)
    calls = [_calls_per_round(batch) for batch in batches]
    while now() - began < _WARM_UP * budget:
        for batch, count in zip(batches, calls, strict=True):
            batch(count)
    rounds: list[list[list[float]]] = [[] for _ in batches]
    for number in range(1, _MOST_ROUNDS + 1):
        for contender in _order(len(batches), number):
            rounds[contender].append(batches[contender](calls[contender]))
        spent = (now() - began) / budget
        if number >= LEAST_ROUNDS and (spent >= 1 or (spent >= _LEAST_SPENT and all(map(is_stable, rounds)))):
            break
    return rounds


def _calls_per_round(batch: Batch) -> int:
    return max(1, min(_CALLS_PER_ROUND, int(_MOST_MICROSECONDS_PER_ROUND / batch(1)[0])))


def _order(contenders: int, number: int) -> list[int]:
    """Rotated and reversed by turns, so that none always follows the one that heats the device most."""
    return [(contender + number // 2) % contenders for contender in range(contenders)][:: 1 if number % 2 else -1]
