"""All that the report says of one architecture, under one kind of evidence."""

from collections import Counter
from dataclasses import dataclass

from moeverify.records.part import Label
from moeverify.records.result import COMPILED, Result
from moeverify.reports.accuracy import accuracy_table
from moeverify.reports.branches import branch_tables
from moeverify.reports.coverage import Coverage, coverages, untested_table
from moeverify.reports.figures import Table
from moeverify.reports.report import Report
from moeverify.reports.resources import resource_tables
from moeverify.reports.side_by_side import side_by_side
from moeverify.reports.speed import timings
from moeverify.reports.trends import history_table
from moeverify.reports.work import work_tables


@dataclass(frozen=True)
class Section:
    label: Label
    tally: dict[str, int]
    accuracy: Table
    side_by_side: list[Table]
    timings: Table
    # What builds need, or what the simulator counted.
    resources: list[Table]
    coverages: list[Coverage]
    untested: Table
    branches: list[Table]
    remarks: Table
    history: Table


def sections(report: Report) -> list[Section]:
    return [_section(report, label, results) for label, results in report.by_label.items()]


def _section(report: Report, label: Label, results: list[Result]) -> Section:
    # A build tests no value of any field.
    covered = [] if label.evidence == COMPILED else coverages(report, label)
    remarks = Counter((result.kernel, note) for result in results for note in result.notes)
    return Section(
        label,
        report.tally(results, len(report.missing.get(label, ()))),
        accuracy_table(report, results),
        side_by_side(report.run, results),
        timings(results, slowest_first=True),
        [*resource_tables(results), *work_tables(results)],
        covered,
        untested_table(report, label, covered),
        branch_tables(results),
        Table("Remarks", ("kernel", "remark", "cases"), [(*key, str(n)) for key, n in remarks.most_common()]),
        history_table(report.history.get(label, [])),
    )
