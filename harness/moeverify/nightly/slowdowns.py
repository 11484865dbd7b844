"""The second measurement of what seems slower. A neighbour or a hot card seldom strikes the same shape twice."""

from collections.abc import Sequence
from dataclasses import replace

from moeverify.nightly.programme import Programme
from moeverify.outcome import Status
from moeverify.results.comparison import Comparison, TimeChange
from moeverify.results.rounds import Change, least_effect
from moeverify.results.run import Run


def suspects(comparison: Comparison) -> list[TimeChange]:
    return [timing for timing in comparison.timings if timing.change is Change.SLOWER or _looks_slower(timing, 1)]


def unsettled(comparison: Comparison) -> list[TimeChange]:
    """They are not shown to be slower, but a baseline that took them in could hide a slowdown for good."""
    return [timing for timing in comparison.timings if _looks_slower(timing, 2)]


def measured_again(run: Run, suspected: Sequence[TimeChange], programmes: Sequence[Programme]) -> Run:
    """The second measurement takes the place of the first, so that a fluke does not become the baseline either."""
    fresh = {}
    for programme in programmes:
        names = {timing.case: timing.kernel for timing in suspected if programme.is_called(timing.kernel, timing.case)}
        if names and (again := programme.measure_again(names)):
            for result in again.results:
                if result.status is not Status.INVALID:
                    fresh[names[result.case], result.case, result.label] = replace(result, kernel=names[result.case])
    return replace(run, results=[fresh.get((r.kernel, r.case, r.label), r) for r in run.results])


def _looks_slower(timing: TimeChange, effects: int) -> bool:
    return timing.change is Change.UNDECIDED and timing.after - timing.before > effects * least_effect(timing.before)
