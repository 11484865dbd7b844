"""From run folders to a report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from moeverify.errors import UsageError, missing_file
from moeverify.reports.past import with_past
from moeverify.reports.report import Report
from moeverify.results.folder import load_run
from moeverify.results.merging import merged
from moeverify.results.night import load_night
from moeverify.results.run import Run


def load_report(folders: Sequence[Path], past: Sequence[Path], command: str) -> Report:
    for folder in (*folders, *past):
        if not folder.exists():
            raise missing_file("run folder", folder)
    runs, nights = list(map(load_run, folders)), {folder: load_night(folder) for folder in folders}
    if len(runs) == 1 and (night := nights[folders[0]]):
        if past:
            raise UsageError(f"--past: {folders[0]} is a night, which has its own baseline and history")
        return Report.of(runs[0], night)
    run = runs[0] if len(runs) == 1 else merged(runs, command)
    run.remarks += [
        f"{folder} is a night. Only its own report applies its ledger and its baseline."
        for folder, night in nights.items()
        if night
    ]
    if not past:
        return Report(run)
    own = {folder.resolve() for folder in folders}
    earlier = {str(folder): found for folder, found in _past_runs(past, run) if folder.resolve() not in own}
    if not earlier:
        raise UsageError(f"--past: there is no earlier run of these cases in {', '.join(map(str, past))}")
    return with_past(run, earlier)


def _past_runs(past: Sequence[Path], run: Run) -> Iterator[tuple[Path, Run]]:
    """A run that is named always counts. Of a folder of runs, only the earlier ones that share a case do."""
    cases = {result.case for result in run.results}
    for path in past:
        inner = [] if (path / "run.json").exists() else sorted(path.glob("*/run.json"))
        if not inner:
            yield path, load_run(path)
        for header in inner:
            found = load_run(header.parent)
            if found.started <= run.started and any(result.case in cases for result in found.results):
                yield header.parent, found
