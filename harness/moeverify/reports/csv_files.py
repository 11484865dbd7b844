"""results.csv, builds.csv and work.csv, for spreadsheets. What does not apply is an empty cell."""

from dataclasses import fields

from moeverify.records.build import Build
from moeverify.records.work import COUNTERS
from moeverify.reports.frames import COLUMNS, PLACE, attributes, result_row
from moeverify.reports.report import Report
from moeverify.reports.text import csv_text

_BUILD = tuple(item.name for item in fields(Build))
_LAUNCH = ("name", *COUNTERS)
_CALL = ("config", "needed_flops", "least_bytes")


def results_csv(report: Report) -> str:
    rows = [_as_text(result_row(report, result)) for result in report.run.results]
    return csv_text(rows, COLUMNS)


def builds_csv(report: Report) -> str:
    rows = [
        _cells(result, PLACE)
        | _cells(build, _BUILD)
        | {"flags": "; ".join(build.flags), "matrix_instructions": "; ".join(build.matrix_instructions)}
        for result in report.run.results
        for build in result.builds
    ]
    return csv_text(rows, (*PLACE, *_BUILD))


def work_csv(report: Report) -> str:
    """A row for each simulated launch. The last three columns are those of its whole call."""
    rows = [
        _cells(result, (*PLACE, "status")) | _cells(launch, _LAUNCH) | _cells(work, _CALL)
        for result in report.run.results
        for work in result.work
        for launch in work.launches
    ]
    return csv_text(rows, (*PLACE, "status", *_LAUNCH, *_CALL))


def _cells(value: object, names: tuple[str, ...]) -> dict[str, str]:
    return _as_text(attributes(value, names))


def _as_text(row: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in row.items()}
