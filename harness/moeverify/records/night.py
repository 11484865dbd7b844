"""What a nightly run adds to its results, and the file in its run folder that keeps it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from moeverify.records.comparison import Comparison, TimeChange
from moeverify.records.result import Result
from moeverify.records.stored import opening, restored, versioned_json, versioned_text

FORMAT_VERSION = 1
NIGHT_FILE = "night.json"


@dataclass(frozen=True)
class Step:
    name: str
    # `done`, whatever it found; `skipped`; or `failed`, which leaves the night incomplete.
    outcome: str
    # What it found, or why it did not.
    message: str
    command: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Fault:
    """A group of failures that the ledger does not cover."""

    title: str
    # The smallest first.
    cases: list[str]
    # The shrunk case's result if `is_shrunk`, and otherwise that of the first of `cases`.
    result: Result
    is_shrunk: bool = False
    # It fails this way only when all of these hold.
    conditions: list[str] = field(default_factory=list)
    # The first of the nights in a row that had it, or None if that is tonight.
    since: str | None = None


@dataclass(frozen=True)
class KnownFailure:
    """An entry of the ledger, and the cases within its limits that ran tonight."""

    kernel: str
    symptom: str
    reason: str
    # The results that it covers, the smallest first, as [case, kernel, arch, evidence].
    failed: list[list[str]]
    passed: int

    @property
    def is_unexpected_pass(self) -> bool:
        return bool(self.passed) and not self.failed


@dataclass(frozen=True)
class Point:
    """One night, in a trend."""

    # Of its folder.
    name: str
    started: str
    commit: str | None
    exit_status: int
    passed: int
    # Those that the ledger does not cover, and those that it does.
    failed: int
    known: int
    # By kernel: the worst RMS / limit of the cases that passed, and the geometric mean of the times.
    rms_share: dict[str, float]
    microseconds: dict[str, float]

    def __post_init__(self) -> None:
        if self.exit_status not in (0, 1, 2):
            raise ValueError("exit_status must be 0, 1 or 2")


@dataclass
class Night:
    # Nights are compared only if this is the same.
    hardware: str
    seed: int
    steps: list[Step] = field(default_factory=list)
    # The name of the last good night's folder, and what changed since. None if there is no such night.
    baseline: str | None = None
    comparison: Comparison | None = None
    # Tonight's own first, and then the largest.
    faults: list[Fault] = field(default_factory=list)
    known: list[KnownFailure] = field(default_factory=list)
    # The first measurements of suspected slowdowns. The run and the comparison have the second.
    suspected: list[TimeChange] = field(default_factory=list)
    # On this hardware, the oldest first and tonight last.
    history: list[Point] = field(default_factory=list)
    # Why the verdict is incomplete.
    gaps: list[str] = field(default_factory=list)
    # The user made it the baseline, whatever it found.
    is_accepted: bool = False
    # As a run's.
    warnings: list[str] = field(default_factory=list)
    # As [kernel, case]: failures of earlier nights that got no verdict tonight, and so are not known to be mended.
    unsettled: list[list[str]] = field(default_factory=list)

    @property
    def failed_steps(self) -> int:
        return sum(step.outcome == "failed" for step in self.steps)

    @property
    def regressions(self) -> list[str]:
        """Why the night failed."""
        counts = {"failed": sum(len(fault.cases) for fault in self.faults)}
        if self.comparison and not self.is_accepted:
            counts |= {"now unsupported": len(self.comparison.now_unsupported), "slower": len(self.comparison.slower)}
            counts["with more work"] = self.comparison.cases_with_more_work
        return [f"{count} {what}" for what, count in counts.items() if count]

    @property
    def exit_status(self) -> int:
        return 1 if self.regressions else 2 if self.gaps else 0

    @property
    def is_good(self) -> bool:
        return self.is_accepted or self.exit_status == 0

    @property
    def headline(self) -> str:
        word = ("PASSED", "FAILED", "INCOMPLETE")[self.exit_status]
        counts = {
            "passed": self.history[-1].passed if self.history else 0,
            "known to fail": sum(len(entry.failed) for entry in self.known),
            "in the ledger but passing": sum(entry.is_unexpected_pass for entry in self.known),
        }
        found = [f"{count} {what}" for what, count in counts.items() if count]
        return f"{word}: {', '.join([*self.regressions, *found, *self.gaps, *self.warnings])}"

    def to_text(self) -> str:
        return versioned_text(asdict(self), FORMAT_VERSION)


def load_night(folder: Path) -> Night | None:
    """None if the folder is not that of a finished night."""
    path = folder / NIGHT_FILE
    with opening(path):
        return restored(Night, versioned_json(path, path.read_bytes(), FORMAT_VERSION)) if path.exists() else None
