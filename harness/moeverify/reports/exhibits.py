"""The groups of failures, in the order in which a reader should meet them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from moeverify.reports.report import KNOWN, Report
from moeverify.reports.summary import grouped
from moeverify.reports.text import counted
from moeverify.results.grouping import groups_of
from moeverify.results.part import Label
from moeverify.results.result import Result

if TYPE_CHECKING:
    from moeverify.results.night import Fault


@dataclass(frozen=True)
class Exhibit:
    title: str
    # What is shown in full: the smallest member, or the case that it was shrunk to.
    lead: Result
    # The smallest first.
    members: list[Result]
    is_new: bool = False
    # The ledger's reason.
    excuse: str | None = None
    since: str | None = None
    is_shrunk: bool = False
    conditions: list[str] = field(default_factory=list)

    @property
    def heading(self) -> str:
        return f"{counted(len(self.members), 'case')} of {self.lead.kernel}: {self.title}"

    @property
    def tags(self) -> list[str]:
        return ["new"] * self.is_new + [f"since {self.since}"] * bool(self.since) + ["shrunk"] * self.is_shrunk

    @cached_property
    def by_label(self) -> dict[Label, list[Result]]:
        return grouped(self.members, lambda result: result.label)


def exhibits(report: Report) -> dict[str, list[Exhibit]]:
    """By their headings. What is new comes first, and what the ledger covers comes last."""
    failures = grouped(report.run.failures, lambda result: report.outcome(result) == KNOWN)
    unexcused = failures.get(False, [])
    lists = {
        "Failed shapes": _of_night(report, unexcused) if report.night else _of_groups(report, unexcused),
        "Cases with no verdict": _of_groups(report, report.run.invalid),
        "Known failures": _of_groups(report, failures.get(True, [])),
    }
    return {
        f"{heading} ({sum(len(one.members) for one in found)}), in {counted(len(found), 'group')}": found
        for heading, found in lists.items()
        if found
    }


def _of_groups(report: Report, results: list[Result]) -> list[Exhibit]:
    fresh = report.comparison.new_failures if report.comparison else ()
    new = {(result.case, result.kernel, result.label) for result in fresh}
    found = []
    for group in groups_of(results):
        excuse = report.excuse(group.smallest)
        is_new = excuse is None and any((r.case, r.kernel, r.label) in new for r in group.members)
        found.append(Exhibit(group.title, group.smallest, group.members, is_new, excuse))
    return sorted(found, key=lambda exhibit: not exhibit.is_new)


def _of_night(report: Report, results: list[Result]) -> list[Exhibit]:
    assert report.night
    left = grouped(results, lambda result: (result.kernel, result.case))

    def exhibit(fault: Fault) -> Exhibit:
        members = [result for case in fault.cases for result in left.pop((fault.result.kernel, case), ())]
        shown = Exhibit(fault.title, fault.result, members or [fault.result], is_new=fault.since is None)
        return replace(shown, since=fault.since, is_shrunk=fault.is_shrunk, conditions=fault.conditions)

    found = list(map(exhibit, report.night.faults))
    return found + _of_groups(report, [result for results in left.values() for result in results])
