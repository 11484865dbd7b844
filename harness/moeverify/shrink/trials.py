"""Whether other cases fail in the same way as the first, within a budget of time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from moeverify.cases.case import Case
from moeverify.child.requests import Extras
from moeverify.outcome import Status
from moeverify.records.grouping import symptom
from moeverify.records.result import Result
from moeverify.runner.replay import Replay

_LEAST_HANG_SECONDS = 1.0
MOST_TRIES = 20
_SECONDS_TO_RECUR = 2.0
# The chance of taking a flaky failure for a pass.
_MISS_CHANCE = 0.05
# Larger outputs always have some element that can be told from zero.
_MOST_BLIND_BYTES = 1 << 14


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Rate:
    failures: int
    runs: int

    @property
    def tries(self) -> int:
        """How often to run a case before believing that it passes."""
        if self.failures in (0, self.runs):
            return 1
        return min(MOST_TRIES, math.ceil(math.log(_MISS_CHANCE) / math.log(1 - self.failures / self.runs)))


class Trials:
    def __init__(self, replay: Replay, first: Result) -> None:
        self._replay, self._first = replay, first
        self.after: Sequence[Case] = replay.after
        self.deadline = math.inf
        self.tries, self.count = 1, 0
        # Whether each trial gets a process of its own, as a kernel that keeps state needs.
        self.is_isolated = bool(replay.after)
        self.failed: dict[Case, Result] = {replay.case: first}
        self._others: dict[Case, bool | None] = {}

    def fails(self, case: Case) -> bool | None:
        """True if it fails alike, False if it passes, and None if it is refused or fails in another way."""
        if case not in self.failed and case not in self._others:
            for _ in range(self.tries):
                if (outcome := self._run(case, self.is_isolated)) is not False:
                    break
            if not outcome:
                self._others[case] = outcome
        return case in self.failed or self._others[case]

    def names_cause(self, case: Case) -> bool:
        """Whether it tells the first failure's cause from every other. A trial only tests whether that one fits."""
        self.count += 1
        return self._replay.checker.replay(self._replay.kernel, case, self.after).cause == self._first.cause

    def is_fair(self, case: Case) -> bool:
        """Whether a mended kernel would pass it, and not be left without a verdict."""
        is_large = case.cost().output_bytes > _MOST_BLIND_BYTES and case.routes > 64
        return is_large or not self._replay.checker.is_blind(self._replay.kernel, case)

    def rate(self, case: Case, least_runs: int, seconds: float) -> Rate:
        """Each run is in a fresh process. It takes more of them once one has passed."""
        failures, runs, until = 0, 0, time.monotonic() + seconds
        while runs < (least_runs if failures == runs else MOST_TRIES) and (not runs or time.monotonic() < until):
            failures, runs = failures + bool(self._run(case, isolated=True, patient=True)), runs + 1
        return Rate(failures, runs)

    def recurs(self, case: Case) -> bool:
        """Whether it keeps failing in a process that has run it. Such runs cost far less than fresh ones."""
        until = time.monotonic() + _SECONDS_TO_RECUR
        for _ in range(MOST_TRIES):
            if self._run(case, isolated=False, patient=True) is False:
                return False
            if time.monotonic() > until:
                break
        return True

    def without_earlier_cases(self) -> Case | None:
        """Drop the earlier cases that are not needed. A sequence of the case's own may replace them all."""
        case, everything = self._replay.case, self.after
        self.after = []
        for alone in (case, *(case.but(sequence=sequence) for sequence in ("refill", "grow"))):
            if self._run(alone, isolated=True):
                return alone
        for earlier in everything if len(everything) > 1 else ():
            self.after = [earlier]
            if self._run(case, isolated=True):
                return None
        self.after = everything
        return None

    def doubt_passes(self) -> None:
        """A miss only slows the search, but among so many trials one would be stated as a condition."""
        if self.tries > 1:
            self.tries = max(MOST_TRIES, 3 * self.tries)
            self.forget_passes()

    def forget_passes(self) -> None:
        self._others.clear()

    def _run(self, case: Case, isolated: bool, patient: bool = False) -> bool | None:
        checker, first = self._replay.checker, self._first
        left = self.deadline - time.monotonic()
        if left <= 0 and not patient:
            raise OutOfTime
        if isolated:
            checker.sandbox.replace_child()
        seconds = self._seconds_per_call(case, left, patient)
        extras = Extras(causes=(first.cause,) if first.cause else (), seconds=seconds)
        result = checker.replay(self._replay.kernel, case, self.after, extras)
        self.count += 1
        if result.status is Status.PASSED:
            return False
        if first.cause:
            is_alike = result.explanation is not None and first.cause in result.explanation.fits
        else:
            is_alike = symptom(result) == symptom(first)
        if is_alike:
            self.failed[case] = result
        return is_alike or None

    def _seconds_per_call(self, case: Case, left: float, patient: bool) -> float:
        usual = self._replay.checker.usual_seconds(case)
        if self._first.status is Status.TIMEOUT:
            # Waiting in full for each hang would spend the budget on a few trials.
            short = max(_LEAST_HANG_SECONDS, 5 * self._replay.checker.sandbox.longest_call)
            return min(usual, short * (5 if patient else 1))
        return usual if patient else min(usual, max(left, _LEAST_HANG_SECONDS))
