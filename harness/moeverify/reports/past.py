"""Setting a run beside earlier ones."""

from collections.abc import Mapping
from statistics import geometric_mean

from moeverify.outcome import Status
from moeverify.reports.report import Report
from moeverify.reports.summary import grouped, labels
from moeverify.results.comparing import compared
from moeverify.results.environment import gpu_kinds
from moeverify.results.night import Point
from moeverify.results.part import Label
from moeverify.results.run import Run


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
        {(r.kernel, r.case): r.timing.microseconds for r in results if r.timing and is_alike}
        for _, run, results in own
        for is_alike in [hardware(run) == hardware(runs[-1][1])]
    ]
    common = [key for last in times[-1:] for key in last if all(key in found for found in times if found)]
    points = []
    for (name, run, results), found in zip(own, times, strict=True):
        passed = [result for result in results if result.status is Status.PASSED]
        failed = sum(result.status.is_failure for result in results)
        shares = grouped(((r.kernel, r.accuracy.rms_share) for r in passed if r.accuracy), lambda pair: pair[0])
        rms = {kernel: max(share for _, share in pairs) for kernel, pairs in shares.items()}
        timed = grouped(common if found else (), lambda key: key[0])
        means = {kernel: geometric_mean(found[key] for key in keys) for kernel, keys in timed.items()}
        points.append(Point(name, run.started, run.commit, run.exit_status, len(passed), failed, 0, rms, means))
    return points
