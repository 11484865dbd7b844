"""results.csv, builds.csv and work.csv, for pandas and spreadsheets. What does not apply is an empty cell."""

from dataclasses import fields

from moeverify.outcome import Accuracy
from moeverify.records.build import Build
from moeverify.records.result import Result
from moeverify.records.work import COUNTERS
from moeverify.reports.accuracy import FIGURES, figure
from moeverify.reports.report import Report
from moeverify.reports.text import csv_text

_PLACE = ("case", "op", "kernel", "arch", "formats", "evidence")
_RESULT = (*_PLACE, "status", "cause", "message", "repro", "seconds")
_ACCURACY = tuple(item.name for item in fields(Accuracy))
_TIMING = ("microseconds", "is_stable", "tflops", "gigabytes_per_second", "roofline_share", "baseline_microseconds")
_BUILD = tuple(item.name for item in fields(Build))
_LAUNCH = ("name", *COUNTERS)
_CALL = ("config", "needed_flops", "least_bytes")


def results_csv(report: Report) -> str:
    """The fields of the cases follow the fixed columns."""
    rows = [_result_row(report, result) for result in report.run.results]
    return csv_text(rows, (*_RESULT, "known_failure", *_ACCURACY, *_TIMING))


def builds_csv(report: Report) -> str:
    rows = [
        _cells(result, _PLACE)
        | _cells(build, _BUILD)
        | {"flags": "; ".join(build.flags), "matrix_instructions": "; ".join(build.matrix_instructions)}
        for result in report.run.results
        for build in result.builds
    ]
    return csv_text(rows, (*_PLACE, *_BUILD))


def work_csv(report: Report) -> str:
    """A row for each simulated launch. The last three columns are those of its whole call."""
    rows = [
        _cells(result, (*_PLACE, "status")) | _cells(launch, _LAUNCH) | _cells(work, _CALL)
        for result in report.run.results
        for work in result.work
        for launch in work.launches
    ]
    return csv_text(rows, (*_PLACE, "status", *_LAUNCH, *_CALL))


def _result_row(report: Report, result: Result) -> dict[str, str]:
    case = report.case(result.case)
    row = _cells(result, _RESULT) | {"known_failure": report.excuse(result) or ""}
    if result.accuracy:
        row |= _cells(result.accuracy, _ACCURACY) | {name: str(figure(result, name)) for name in FIGURES.values()}
    if result.timing:
        row |= _cells(result.timing, _TIMING)
    return row | _cells(case, tuple(name for name in case.domains() if name not in case.lacks))


def _cells(value: object, names: tuple[str, ...]) -> dict[str, str]:
    return {name: str(found) for name in names if (found := getattr(value, name)) is not None}
