"""What changed between two runs. `compare.changes` finds it."""

from collections import Counter
from dataclasses import dataclass, field

from moeverify.records.result import Result
from moeverify.records.rounds import Change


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

    @property
    def cases_with_more_work(self) -> int:
        return len({(rise.case, rise.kernel, rise.arch) for rise in self.more_work})

    @property
    def slower(self) -> list[TimeChange]:
        return [timing for timing in self.timings if timing.change is Change.SLOWER]

    @property
    def exit_status(self) -> int:
        has_regressed = self.new_failures or self.now_unsupported or self.slower or self.more_work
        return 1 if has_regressed else 2 if self.gaps else 0

    @property
    def headline(self) -> str:
        word = ("NO REGRESSION", "REGRESSED", "INCOMPLETE")[self.exit_status]
        times = Counter(timing.change for timing in self.timings)
        counts = {
            "newly failing": len(self.new_failures),
            "now unsupported": len(self.now_unsupported),
            "with more work": self.cases_with_more_work,
            "fixed": len(self.fixes),
            "still failing": len(self.persisting),
            **{change.value: times[change] for change in Change},
        }
        found = [f"{count} {what}" for what, count in counts.items() if count]
        return f"{word}: {', '.join([f'{self.shared} compared', *found, *self.gaps])}"
