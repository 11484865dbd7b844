"""A whole shrink: measure how reliably the case fails, search, confirm, and find what matters."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from moeverify.cases.case import Case
from moeverify.outcome import Cause, Status
from moeverify.records.result import Result
from moeverify.runner.replay import Replay
from moeverify.shrink.relevance import Relevance
from moeverify.shrink.search import CaseSearch, widened
from moeverify.shrink.trials import MOST_TRIES, OutOfTime, Rate, Trials

# Shares of the budget. What the search leaves goes to finding the fields that matter.
_FOR_SEARCH, _FOR_A_RATE = 0.8, 0.15
_RUNS_TO_TRUST = 3
_WIDTHS = (1, 4, 8, 16, 32)


@dataclass
class Shrunk:
    """It is up to date at every moment, so that an interruption loses nothing."""

    first: Result
    case: Case
    after: list[Case]
    result: Result
    trials: int = 0
    # Of the smallest case, in fresh processes.
    rate: Rate | None = None
    is_complete: bool = False
    conditions: list[str] = field(default_factory=list)
    conditions_are_complete: bool = False


def first_failure(replay: Replay, seconds: float) -> tuple[Result, int]:
    """The case's result, and how many runs it took. A pass is tried again, in case the failure is flaky."""
    runs, until = 0, time.monotonic() + seconds * _FOR_A_RATE
    while True:
        replay.checker.sandbox.replace_child()
        result, runs = replay.result(), runs + 1
        if result.status is not Status.PASSED or runs == MOST_TRIES or time.monotonic() > until:
            return result, runs


def shrink(replay: Replay, shrunk: Shrunk, runs: int, seconds: float, improved: Callable[[Case], None]) -> None:
    """`runs` is how many it took to get the first failure."""
    began, trials = time.monotonic(), Trials(replay, shrunk.first)

    def note(case: Case) -> None:
        shrunk.case, shrunk.result, shrunk.after = case, trials.failed[case], list(trials.after)
        improved(case)

    def search(is_telling: Callable[[Case], bool]) -> None:
        def is_better(case: Case) -> bool:
            return bool(trials.fails(case)) and trials.is_fair(case) and is_telling(case)

        trials.deadline = began + seconds * _FOR_SEARCH
        while not _searched_and_confirmed(replay, shrunk, trials, CaseSearch(shrunk.case, is_better, note), seconds):
            pass
        trials.deadline = began + seconds
        _explain(replay, shrunk, trials)

    try:
        trials.tries = Rate(1, runs).tries
        if replay.after:
            note(trials.without_earlier_cases() or replay.case)
            replay = replace(replay, case=shrunk.case, after=shrunk.after)
        search(lambda case: True)
        if shrunk.result.cause != shrunk.first.cause and shrunk.first.cause and time.monotonic() < began + seconds / 3:
            # Alone the cause fits, but another fits better, as when the whole output has become a dropped tail.
            note(replay.case)
            search(lambda case: trials.names_cause(widened(case, _WIDTHS[-1])))
        trials.doubt_passes()
        with suppress(OutOfTime):
            for condition in Relevance(shrunk.case, trials.fails, trials.failed).conditions():
                shrunk.conditions.append(condition)
            shrunk.conditions_are_complete = True
    finally:
        shrunk.trials = trials.count


def _searched_and_confirmed(replay: Replay, shrunk: Shrunk, trials: Trials, search: CaseSearch, seconds: float) -> bool:
    """False if the search was misled, by a kernel's state or by flakiness, and must go again."""
    shrunk.is_complete = False
    with suppress(OutOfTime):
        # Which configs of an autotuner a case tries depends on its id, unless it tries them all.
        if "autotuned to" in shrunk.first.call and search.best.sequence == "repeat":
            search.attempt(sequence="configs")
            search.run(pinned=["sequence"])
        search.run()
        shrunk.is_complete = True
    is_hang = shrunk.first.status is Status.TIMEOUT
    is_slow = is_hang or not replay.checker.target.is_interpreted
    shrunk.rate = rate = trials.rate(shrunk.case, 1 + (not is_slow) * _RUNS_TO_TRUST, seconds * _FOR_A_RATE)
    if rate.failures == rate.runs and not (is_hang or trials.is_isolated or trials.recurs(shrunk.case)):
        shrunk.rate = rate = trials.rate(shrunk.case, MOST_TRIES, seconds * _FOR_A_RATE)
        if rate.failures == rate.runs:
            # It is not flaky, but needs a fresh process, which the search's passes did not have.
            trials.is_isolated = True
            trials.forget_passes()
            return not shrunk.is_complete
    if not rate.failures and shrunk.case != replay.case:
        was_isolated, trials.is_isolated = trials.is_isolated, True
        shrunk.case, shrunk.result = replay.case, trials.failed[replay.case]
        shrunk.rate, shrunk.is_complete = None, False
        trials.failed = {replay.case: shrunk.result}
        trials.forget_passes()
        return was_isolated
    tries, trials.tries = trials.tries, max(trials.tries, rate.tries)
    if trials.tries > tries == 1:
        trials.forget_passes()
        return not shrunk.is_complete
    return True


def _explain(replay: Replay, shrunk: Shrunk, trials: Trials) -> None:
    """The trials tested one cause at most. So few elements may fit others too, and then a few more are kept."""
    cause = shrunk.first.cause
    if shrunk.first.explanation is None:
        return
    for case in dict.fromkeys(widened(shrunk.case, width) for width in _WIDTHS):
        replay.checker.sandbox.replace_child()
        result = replay.checker.replay(replay.kernel, case, shrunk.after)
        if result.explanation and result.cause == cause and case != shrunk.case:
            shrunk.case, shrunk.result, trials.failed[case] = case, result, result
        elif result.explanation and case == shrunk.case:
            shrunk.result = _settled(result, cause)
        if not cause or result.cause == cause or time.monotonic() > trials.deadline:
            return


def _settled(result: Result, cause: str | None) -> Result:
    """Of the causes that a small case leaves open, the first failure has shown which it is."""
    if not (result.explanation and cause and cause in result.explanation.fits):
        return result
    if cause != Cause.UNWRITTEN.value and Cause.UNWRITTEN.value in result.explanation.fits:
        return result  # It gives nothing but zeros, which would not show the reader why.
    bare = result.message.removesuffix(result.explanation.appended_to(""))
    settled = replace(result.explanation, cause=cause, fits={cause: result.explanation.fits[cause]})
    return replace(result, explanation=settled, message=settled.appended_to(bare))
