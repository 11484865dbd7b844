"""Results as pandas DataFrames. pandas takes a while to import, so that waits until there is something to tabulate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moeverify.errors import UsageError, missing_file
from moeverify.outcome import Accuracy
from moeverify.records.folder import HEADER, load_run
from moeverify.records.result import Result
from moeverify.reports.report import FIGURES, Report, figure

if TYPE_CHECKING:
    from pandas import DataFrame

PLACE = ("case", "op", "kernel", "arch", "formats", "evidence")
_RESULT = (*PLACE, "status", "cause", "message", "repro", "seconds")
_ACCURACY = tuple(item.name for item in fields(Accuracy))
_TIMING = ("microseconds", "is_stable", "tflops", "gigabytes_per_second", "roofline_share", "baseline_microseconds")
_DIGESTS = ("output_digest", "reference_digest")
# The fields of the cases follow these.
COLUMNS = (*_RESULT, "known_failure", *_ACCURACY, *_TIMING, *_DIGESTS)
_OF_THE_RUN = ("run", "started", "commit", "verdict")


def frame(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> DataFrame:
    """With these columns, and then any others that a row has."""
    from pandas import DataFrame

    table = DataFrame([{name: _encodable(cell) for name, cell in row.items()} for row in rows])
    return table.reindex(columns=list(dict.fromkeys([*columns, *table.columns])))


def result_row(report: Report, result: Result) -> dict[str, Any]:
    """What does not apply is left out."""
    case = report.case(result.case)
    row = attributes(result, (*_RESULT, *_DIGESTS)) | {"status": result.status.value}
    if excuse := report.excuse(result):
        row["known_failure"] = excuse
    if result.accuracy:
        row |= attributes(result.accuracy, _ACCURACY) | {name: figure(result, name) for name in FIGURES.values()}
    if result.timing:
        row |= attributes(result.timing, _TIMING)
    return row | attributes(case, [name for name in case.domains() if name not in case.lacks])


def attributes(value: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: found for name in names if (found := getattr(value, name)) is not None}


def stored_results(paths: Sequence[Path]) -> DataFrame:
    """Of runs, nights and folders of them, the oldest first. A run that is reached twice counts once."""
    from pandas import to_datetime

    from moeverify.records.night import load_night

    folders = {folder.resolve(): folder for path in paths for folder in _run_folders(path)}.values()
    reports = {folder: Report.of(load_run(folder), load_night(folder)) for folder in folders}
    rows = []
    for folder, report in sorted(reports.items(), key=lambda item: item[1].run.started):
        verdict = report.verdict.headline.partition(":")[0]
        about = {"run": str(folder), "started": report.run.started, "commit": report.run.commit, "verdict": verdict}
        rows += [about | result_row(report, result) for result in report.run.results]
    table = _typed(frame(rows, (*_OF_THE_RUN, *COLUMNS)))
    return table.assign(started=to_datetime(table["started"], utc=True, format="ISO8601"))


def _encodable(cell: object) -> object:
    """pandas may keep text in Arrow, which refuses the surrogates that stand for a file name's undecodable bytes."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def _typed(table: DataFrame) -> DataFrame:
    """A column has its type even if no row fills it."""
    numbers = dict.fromkeys(("seconds", *_ACCURACY, *_TIMING), "float64")
    others = dict.fromkeys((name for name in COLUMNS if table[name].isna().all()), "string")
    return table.astype(others | numbers | {"elements": "Int64", "wrong": "Int64", "is_stable": "boolean"})


def _run_folders(path: Path) -> list[Path]:
    if not path.exists():
        raise missing_file("run folder", path)
    if not (found := list(_runs_under(path))):
        advice = "Give the folder that holds it" if path.is_file() else f"No folder in it has a {HEADER}"
        raise UsageError(f"{path} is neither a run folder nor a folder of runs. {advice}")
    return found


def _runs_under(path: Path) -> Iterator[Path]:
    """The steps of a night are runs too, but the night has all their results."""
    if (path / HEADER).exists():
        yield path
    elif path.is_dir() and not (path / "steps").is_dir():
        for inner in sorted(path.iterdir()):
            if (inner / HEADER).exists() or not inner.is_symlink():
                yield from _runs_under(inner)
