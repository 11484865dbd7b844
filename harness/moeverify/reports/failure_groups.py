"""The groups of failures in the order in which a reader should meet them, and their heat maps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from moeverify.outcome import Status
from moeverify.records.grouping import groups_of
from moeverify.records.part import Label
from moeverify.records.result import HeatMap, Result
from moeverify.reports.failures import group_remarks
from moeverify.reports.report import KNOWN, Report
from moeverify.reports.summary import grouped
from moeverify.reports.text import counted

if TYPE_CHECKING:
    from moeverify.records.night import Fault

# Yellow to dark red, which also falls steadily in lightness, for those who cannot tell the hues.
_ERROR_COLOURS = ("#fee391", "#fec44f", "#fe9929", "#ec7014", "#d94801", "#b10026", "#800026")
_COLOURS = {
    ".": "#8fb8d8",
    **{str(digit): _ERROR_COLOURS[min(digit, len(_ERROR_COLOURS) - 1)] for digit in range(10)},
    "n": "#4a1486",
}
LEGEND = (
    (_COLOURS["."], "right"),
    *((_COLOURS[str(digit)], f"{4**digit}") for digit in range(len(_ERROR_COLOURS) - 1)),
    (_ERROR_COLOURS[-1], "more times the bound"),
    (_COLOURS["n"], "NaN or Inf"),
)


@dataclass(frozen=True)
class ShownGroup:
    title: str
    # What is shown in full: the smallest member or regression, or the case that it was shrunk to.
    lead: Result
    # The smallest first.
    members: list[Result]
    is_new: bool = False
    # The ledger's reason.
    excuse: str | None = None
    since: str | None = None
    is_shrunk: bool = False
    conditions: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # How many of the members passed in the earlier run.
    regressions: int = 0

    @property
    def heading(self) -> str:
        return f"{counted(len(self.members), 'case')} of {self.lead.kernel}: {self.title}"

    @property
    def tags(self) -> list[str]:
        return (
            ([f"{self.regressions} passed before"] if self.regressions else ["new"] if self.is_new else [])
            + ([f"since {self.since}"] if self.since else [])
            + (["shrunk"] if self.is_shrunk else [])
        )

    @cached_property
    def by_label(self) -> dict[Label, list[Result]]:
        return grouped(self.members, lambda result: result.label)


def shown_groups(report: Report) -> dict[str, list[ShownGroup]]:
    """By their headings. Regressions come first, then whatever else is new, and last what the ledger covers."""
    failures = grouped(report.run.failures, lambda result: report.outcome(result) == KNOWN)
    unexcused = failures.get(False, [])
    failed = _of_night(report, unexcused) if report.night else _of_groups(report, unexcused)
    lists = {
        "Failed shapes": sorted(
            (_with_regressions(report, one) for one in failed), key=lambda one: not one.regressions
        ),
        "Cases with no verdict": _of_groups(report, report.run.invalid),
        "Known failures": _of_groups(report, failures.get(True, [])),
    }
    return {
        f"{heading} ({sum(len(one.members) for one in found)}), in {counted(len(found), 'group')}": [
            replace(one, remarks=group_remarks(one.members, report.run.results)) for one in found
        ]
        for heading, found in lists.items()
        if found
    }


def _with_regressions(report: Report, shown: ShownGroup) -> ShownGroup:
    """The case that leads it is then one that passed before, since `git bisect` can use only such a one."""
    regressed = [result for result in shown.members if report.earlier_status(result) == Status.PASSED]
    lead = regressed[0] if regressed and not shown.is_shrunk else shown.lead
    return replace(shown, lead=lead, regressions=len(regressed))


def _of_groups(report: Report, results: list[Result]) -> list[ShownGroup]:
    fresh = report.comparison.new_failures if report.comparison else ()
    new = {(result.case, result.kernel, result.label) for result in fresh}
    found = []
    for group in groups_of(results):
        excuse = report.excuse(group.smallest)
        is_new = excuse is None and any((r.case, r.kernel, r.label) in new for r in group.members)
        found.append(ShownGroup(group.title, group.smallest, group.members, is_new, excuse))
    return sorted(found, key=lambda shown: not shown.is_new)


def _of_night(report: Report, results: list[Result]) -> list[ShownGroup]:
    assert report.night
    left = grouped(results, lambda result: (result.kernel, result.case))

    def of_fault(fault: Fault) -> ShownGroup:
        members = [result for case in fault.cases for result in left.pop((fault.result.kernel, case), ())]
        shown = ShownGroup(fault.title, fault.result, members or [fault.result], is_new=fault.since is None)
        return replace(shown, since=fault.since, is_shrunk=fault.is_shrunk, conditions=fault.conditions)

    found = list(map(of_fault, report.night.faults))
    return found + _of_groups(report, [result for results in left.values() for result in results])


@dataclass(frozen=True)
class Stripe:
    x: int
    y: int
    width: int
    colour: str
    label: str


def stripes(heat: HeatMap) -> Iterator[Stripe]:
    for y, row in enumerate(heat.cells):
        x = 0
        for glyph, run in groupby(row):
            width = len(list(run))
            if glyph in _COLOURS:
                rows, columns = _span(y, 1, len(heat.cells), heat.rows), _span(x, width, len(row), heat.columns)
                yield Stripe(x, y, width, _COLOURS[glyph], f"row {rows}; {heat.column_axis} {columns}")
            x += width


def _span(first: int, count: int, cells: int, size: int) -> str:
    start, end = (-(-cell * size // cells) for cell in (first, first + count))
    return str(start) if end - start == 1 else f"{start}-{end - 1}"
