"""What changed since the baseline, and what a night did, as tables."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from moeverify.reports.figures import Table
from moeverify.reports.report import Report

if TYPE_CHECKING:
    from moeverify.records.comparison import Comparison, Difference, TimeChange
    from moeverify.records.night import Night
    from moeverify.records.result import Result

_PLACE = ("case", "kernel", "arch", "evidence")


@dataclass(frozen=True)
class Topic:
    """Its table's title reads well after a count."""

    tone: Literal["bad", "doubtful", "good", "neutral"]
    table: Table


def topics(report: Report) -> list[Topic]:
    """Those with something to tell, the gravest first."""
    found = _of_comparison(report, report.comparison) if report.comparison else []
    if report.night:
        passing = [(e.kernel, e.symptom, e.reason, str(e.passed)) for e in report.night.known if e.is_unexpected_pass]
        columns, advice = ("kernel", "symptom", "reason", "passed"), "Remove these entries from the ledger."
        found.append(Topic("doubtful", Table("In the ledger but passing", columns, passing, advice)))
    order = ("bad", "doubtful", "good", "neutral")
    return sorted((topic for topic in found if topic.table.rows), key=lambda topic: order.index(topic.tone))


def night_tables(night: Night) -> list[Table]:
    steps = [(step.name, step.outcome, step.message, f"{step.seconds:.0f}", step.command) for step in night.steps]
    known = [(e.kernel, e.symptom, e.reason, str(len(e.failed)), str(e.passed)) for e in night.known]
    return [
        Table("Steps", ("step", "outcome", "message", "seconds", "command"), steps, f"The seed was {night.seed}.", 1),
        Table("Ledger of known failures", ("kernel", "symptom", "reason", "failed", "passed"), known),
        _times("Suspected slowdowns, as first measured", night.suspected),
    ]


def _of_comparison(report: Report, comparison: Comparison) -> list[Topic]:
    def failures(title: str, results: Iterable[Result]) -> Table:
        rows = [
            (r.case, r.kernel, r.arch, r.evidence, before, r.status, r.cause or "", r.message, r.repro or "")
            for r in results
            if report.excuse(r) is None
            for before in [comparison.earlier_status(r)]
        ]
        return Table(title, (*_PLACE, "before", "status", "cause", "message", "command"), rows, details=2)

    def times(change: str) -> list[TimeChange]:
        return [timing for timing in comparison.timings if timing.change == change]

    by_kind = comparison.new_failures_by_kind.items()
    regressions, *other_new_failures = (failures(kind.capitalize(), results) for kind, results in by_kind)
    environment = [(name, *values) for name, values in comparison.environment.items()]
    return [
        Topic("bad", regressions),
        Topic("bad", _differences("Now unsupported", comparison.now_unsupported)),
        Topic("bad", _times("Slower", times("slower"))),
        Topic("bad", _differences("Risen in work", comparison.more_work)),
        *(Topic("bad", table) for table in other_new_failures),
        Topic("doubtful", failures("Still failing", comparison.persisting)),
        Topic("doubtful", _differences("No longer run", comparison.no_longer_run)),
        Topic("good", _differences("Fixed", comparison.fixes)),
        Topic("good", _times("Faster", times("faster")[::-1])),
        Topic("neutral", _differences("Drifted within the bound", comparison.drifts)),
        Topic("neutral", _differences("Changed in compile resources", comparison.resources)),
        Topic("neutral", _differences("Changed in counts", comparison.work_changes)),
        Topic("neutral", _times("Undecided in speed", times("undecided"))),
        Topic("neutral", Table("Changed in the environment", ("what", "before", "after"), environment)),
    ]


def _differences(title: str, differences: Iterable[Difference]) -> Table:
    rows = [(d.case, d.kernel, d.arch, d.evidence, d.what, d.before, d.after) for d in differences]
    return Table(title, (*_PLACE, "what", "before", "after"), rows)


def _times(title: str, timings: Iterable[TimeChange]) -> Table:
    rows = [(t.case, t.kernel, t.arch, f"{t.before:.1f}", f"{t.after:.1f}", f"{t.ratio - 1:+.1%}") for t in timings]
    return Table(title, ("case", "kernel", "arch", "before, us", "after, us", "change"), rows)
