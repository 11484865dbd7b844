"""From run folders to a report, which sets the run beside earlier ones."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from moeverify.compare.changes import compared
from moeverify.compare.environment import gpu_kinds
from moeverify.errors import UsageError, missing_file
from moeverify.outcome import Status
from moeverify.records.folder import load_run
from moeverify.records.merging import merged
from moeverify.records.night import Point, load_night
from moeverify.records.part import Label
from moeverify.records.run import Run
from moeverify.reports.report import Report
from moeverify.reports.summary import labels
from moeverify.reports.trends import kernel_figures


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


def with_past(run: Run, past: Mapping[str, Run]) -> Report:
    """The earlier runs are given by name. What changed is told against the latest of them."""
    runs = [*sorted(past.items(), key=lambda item: item[1].started), ("this run", run)]
    baseline, base = runs[-2]
    return Report(run, None, baseline, compared(base, run), {label: _history(runs, label) for label in labels(run)})


def _history(runs: list[tuple[str, Run]], label: Label) -> list[Point]:
    """Times count only on the last run's hardware, and only of the cases that were timed every time."""

    def hardware(run: Run) -> list[str]:
        return gpu_kinds(gpu for part in run.parts_under(label) for gpu in part.machine.gpus if gpu.arch == label.arch)

    own = [(name, run, [r for r in run.results if r.label == label]) for name, run in runs if run.parts_under(label)]
    times = [
        {(r.kernel, r.case): r for r in results if r.timing and is_alike}
        for _, run, results in own
        for is_alike in [hardware(run) == hardware(runs[-1][1])]
    ]
    common = [key for last in times[-1:] for key in last if all(key in found for found in times if found)]
    points = []
    for (name, run, results), found in zip(own, times, strict=True):
        passed = sum(result.status is Status.PASSED for result in results)
        failed = sum(result.status.is_failure for result in results)
        figures = kernel_figures(results, (found[key] for key in common if found))
        points.append(Point(name, run.started, run.commit, run.exit_status, passed, failed, 0, *figures))
    return points
