"""What a report is of: a run, and what is known of the runs before it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING

from moeverify.cases.case import Case
from moeverify.ops import op_of, parse_case
from moeverify.outcome import NOT_RUN, Status
from moeverify.records.part import Label
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.summary import caveats, grouped, labels

if TYPE_CHECKING:  # They bring in scipy, which a plain run should not wait for.
    from moeverify.records.comparison import Comparison
    from moeverify.records.night import Night, Point

FAILED, KNOWN, BUILT = "failed", "known to fail", "built"
SHARES = {"error / bound": "bound_share", "RMS / limit": "rms_share", "bias / limit": "bias_share"}
FIGURES = {**SHARES, "relative L2": "relative_l2"}
_UNFINISHED = (
    "The run had not finished when this was written. If it was killed, `moeverify report` on its folder shows every "
    "result that it stored, and `moeverify run` with --resume completes it."
)


@dataclass(frozen=True)
class Report:
    run: Run
    night: Night | None = None
    # The name of an earlier run, and what changed since.
    baseline: str | None = None
    comparison: Comparison | None = None
    # The oldest first, and this run last.
    history: dict[Label, list[Point]] = field(default_factory=dict)

    @staticmethod
    def of(run: Run, night: Night | None) -> Report:
        if night is None:
            return Report(run)
        # A night's history is that of its hardware, which gave the strongest evidence.
        return Report(run, night, night.baseline, night.comparison, dict.fromkeys(labels(run)[:1], night.history))

    @property
    def verdict(self) -> Run | Night:
        """A night forgives the failures in its ledger, and fails for a slowdown."""
        return self.night or self.run

    @property
    def remarks(self) -> list[str]:
        remarks = [*caveats(self.run), *self.run.remarks]
        if self.night and self.night.is_accepted:
            remarks.append("This night was accepted as the baseline, whatever it found.")
        return remarks if self.run.finished else [_UNFINISHED, *remarks]

    @cached_property
    def by_label(self) -> dict[Label, list[Result]]:
        """The strongest evidence first."""
        results = grouped(self.run.results, lambda result: result.label)
        return {label: results.get(label, []) for label in labels(self.run)}

    @property
    def evidence(self) -> Counter[str]:
        """How many results have each kind, the strongest first."""
        return Counter(label.evidence for label, results in self.by_label.items() for _ in results)

    @cached_property
    def missing(self) -> dict[Label, list[tuple[str, str]]]:
        """The kernels and cases that were planned, and have no result."""
        missing: dict[Label, list[tuple[str, str]]] = {}
        for part, cases in self.run.missing_by_part:
            if cases and part.labels:
                kernels = (part.kernels.get(op_of(case)) for case in cases)
                names = (kernel.name if kernel else "" for kernel in kernels)
                missing.setdefault(part.labels[0], []).extend(zip(names, cases, strict=True))
        return missing

    @cached_property
    def case(self) -> Callable[[str], Case]:
        """Reads each id once, however many tables need it."""
        return cache(parse_case)

    def excuse(self, result: Result) -> str | None:
        """The ledger's reason, if it covers this failure."""
        key = result.case, result.kernel, result.arch, result.evidence
        return self._excuses.get(key) if result.status.is_failure else None

    def earlier_status(self, result: Result) -> str:
        """Of a case that fails or has changed its status, if there is an earlier run."""
        return self.comparison.earlier_status(result) if self.comparison else ""

    def outcome(self, result: Result) -> str:
        if result.status.is_failure:
            return FAILED if self.excuse(result) is None else KNOWN
        return BUILT if result.is_only_built else result.status

    def tally(self, results: Iterable[Result], not_run: int = 0) -> dict[str, int]:
        """The gravest first."""
        counts = Counter(map(self.outcome, results)) + Counter({NOT_RUN: not_run})
        order = (FAILED, Status.INVALID, NOT_RUN, Status.PASSED, BUILT, KNOWN, Status.UNSUPPORTED)
        return {outcome: counts[outcome] for outcome in order if counts[outcome]}

    @cached_property
    def _excuses(self) -> dict[tuple[str, ...], str]:
        return {tuple(key): entry.reason for entry in (self.night.known if self.night else ()) for key in entry.failed}


def report_of(subject: Run | Report) -> Report:
    return subject if isinstance(subject, Report) else Report(subject)


def figure(result: Result, name: str) -> float | None:
    """The stored figures are of the finite elements, so an output of NaNs has a stored error of 0."""
    if result.explanation and any("n" in row for row in result.explanation.heat_map.cells):
        return math.inf
    return getattr(result.accuracy, name) if result.accuracy else None
