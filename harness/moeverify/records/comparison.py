"""What changed between two runs. `compare.changes` finds it."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from moeverify.outcome import NOT_RUN, Status
from moeverify.records.result import Result
from moeverify.records.rounds import Change


class NewFailure(StrEnum):
    """By what the case did in the earlier run, the gravest first."""

    REGRESSION = "newly failing"
    CHANGED = "failing in another way"
    FIRST_VERDICT = "failing with no earlier verdict"


@dataclass(frozen=True)
class Difference:
    """Of one case."""

    case: str
    op: str
    kernel: str
    arch: str
    evidence: str
    # What differs, such as the status, a figure of accuracy, or a launch's registers.
    what: str
    before: str
    after: str

    @staticmethod
    def at(result: Result, what: str, before: object, after: object) -> "Difference":
        place = result.case, result.op, result.kernel, result.arch, result.evidence
        return Difference(*place, what, str(before), str(after))


@dataclass(frozen=True)
class TimeChange:
    """Times are in microseconds."""

    case: str
    op: str
    kernel: str
    arch: str
    before: float
    after: float
    change: Change

    def __post_init__(self) -> None:
        if not (self.before > 0 and self.after > 0):
            raise ValueError("times must be positive")

    @property
    def ratio(self) -> float:
        return self.after / self.before


@dataclass
class Comparison:
    # How many cases have a result in both runs.
    shared: int = 0
    # They did not fail before, or failed in another way.
    new_failures: list[Result] = field(default_factory=list)
    persisting: list[Result] = field(default_factory=list)
    fixes: list[Difference] = field(default_factory=list)
    # They passed before, so this is a regression.
    now_unsupported: list[Difference] = field(default_factory=list)
    no_longer_run: list[Difference] = field(default_factory=list)
    # Of accuracy, among the cases that passed both times.
    drifts: list[Difference] = field(default_factory=list)
    resources: list[Difference] = field(default_factory=list)
    # Every pair that may be compared, the largest ratio first.
    timings: list[TimeChange] = field(default_factory=list)
    # By name: before, and after.
    environment: dict[str, list[str]] = field(default_factory=dict)
    # What was not compared, and why.
    remarks: list[str] = field(default_factory=list)
    # Why the verdict is incomplete.
    gaps: list[str] = field(default_factory=list)
    # Of the simulator's counts: the rises that are regressions, and every change.
    more_work: list[Difference] = field(default_factory=list)
    work_changes: list[Difference] = field(default_factory=list)
    # The earlier status of each new failure, and of each that persists.
    earlier_statuses: list[Difference] = field(default_factory=list)

    def earlier_status(self, result: Result) -> str:
        """Of a case that fails, or whose status has changed. A night of the first release has none for failures."""
        return self._earlier.get((result.case, result.kernel, result.arch, result.evidence), "")

    def kind_of(self, failure: Result) -> NewFailure:
        before = self.earlier_status(failure)
        if before in (Status.PASSED, ""):
            return NewFailure.REGRESSION
        is_unjudged = before in (NOT_RUN, Status.UNSUPPORTED, Status.INVALID)
        return NewFailure.FIRST_VERDICT if is_unjudged else NewFailure.CHANGED

    @property
    def new_failures_by_kind(self) -> dict[NewFailure, list[Result]]:
        return {kind: [result for result in self.new_failures if self.kind_of(result) is kind] for kind in NewFailure}

    @cached_property
    def _earlier(self) -> dict[tuple[str, ...], str]:
        known = (*self.earlier_statuses, *self.fixes, *self.now_unsupported, *self.no_longer_run)
        return {(one.case, one.kernel, one.arch, one.evidence): one.before for one in known}

    @property
    def cases_with_more_work(self) -> int:
        return len({(rise.case, rise.kernel, rise.arch) for rise in self.more_work})

    @property
    def slower(self) -> list[TimeChange]:
        return [timing for timing in self.timings if timing.change is Change.SLOWER]

    @property
    def exit_status(self) -> int:
        return 1 if self.new_failures or self._has_other_regressions else 2 if self.gaps else 0

    @property
    def _has_other_regressions(self) -> bool:
        return bool(self.now_unsupported or self.slower or self.more_work)

    @property
    def headline(self) -> str:
        word = ("NO REGRESSION", "REGRESSED", "INCOMPLETE")[self.exit_status]
        failures = self.new_failures_by_kind
        if set(map(self.kind_of, self.new_failures)) == {NewFailure.FIRST_VERDICT} and not self._has_other_regressions:
            word = "FAILED"
        times = Counter(timing.change for timing in self.timings)
        counts = {
            **{kind.value: len(results) for kind, results in failures.items()},
            "now unsupported": len(self.now_unsupported),
            "with more work": self.cases_with_more_work,
            "fixed": len(self.fixes),
            "still failing": len(self.persisting),
            **{change.value: times[change] for change in Change},
        }
        found = [f"{count} {what}" for what, count in counts.items() if count]
        return f"{word}: {', '.join([f'{self.shared} compared', *found, *self.gaps])}"
