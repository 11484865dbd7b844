"""How earlier runs went."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.reports.figures import Chart, Figure, Series, Table
from moeverify.reports.frames import frame

if TYPE_CHECKING:
    from moeverify.records.night import Point

_VERDICTS = ("passed", "failed", "incomplete")


def trend_figures(history: list[Point]) -> list[Figure]:
    def figure(title: str, unit: str, values: list[dict[str, float]]) -> Figure:
        series = []
        for name in dict.fromkeys(name for found in values for name in found):
            known = ((x, found[name]) for x, found in enumerate(values) if math.isfinite(found.get(name, math.nan)))
            series.append(Series(name, "line", [(x, y, f"{y:.4g}\n{history[x].name}") for x, y in known]))
        days = [point.started[5:10] for point in history]
        return Figure(title, {"": Chart("run", unit, series, days)} if series else {})

    counts: list[dict[str, float]] = [{"failed": point.failed} for point in history]
    if any(point.known for point in history):
        counts = [{"failed": point.failed, "known to fail": point.known} for point in history]
    figures = [
        figure("Failures", "cases", counts),
        figure("Worst RMS error that passed", "RMS / limit", [point.rms_share for point in history]),
        figure("Time, as a geometric mean", "% of the first run's", _relative([p.microseconds for p in history])),
    ]
    return [figure for figure in figures if figure.views] if len(history) > 1 else []


def kernel_figures(results: Iterable[Result], timed: Iterable[Result]) -> tuple[dict[str, float], dict[str, float]]:
    """By kernel: the worst RMS / limit of the results that passed, and the geometric mean of the times in `timed`."""
    passed = (result for result in results if result.status is Status.PASSED)
    rows = [{"kernel": result.kernel, "rms": result.accuracy.rms_share} for result in passed if result.accuracy]
    rows += [
        {"kernel": result.kernel, "log": math.log(result.timing.microseconds)} for result in timed if result.timing
    ]
    kernels = frame(rows, ("kernel", "rms", "log")).groupby("kernel", sort=False)
    shares, times = kernels["rms"].max().dropna(), kernels["log"].mean().dropna().map(math.exp)
    return dict(zip(shares.index, shares.tolist(), strict=True)), dict(zip(times.index, times.tolist(), strict=True))


def history_table(history: list[Point]) -> Table:
    rows = [
        (
            p.name,
            p.started,
            (p.commit or "none")[:12],
            _VERDICTS[p.exit_status],
            *map(str, (p.passed, p.failed, p.known)),
        )
        for p in reversed(history)
    ]
    columns = ("run", "started", "commit", "verdict", "passed", "failed", "known to fail")
    return Table("Past runs", columns, rows if len(rows) > 1 else [])


def _relative(times: list[dict[str, float]]) -> list[dict[str, float]]:
    """Kernels differ a hundredfold, and a change of 5% must show."""
    first = {kernel: time for found in reversed(times) for kernel, time in found.items()}
    return [{kernel: 100 * time / first[kernel] for kernel, time in found.items()} for found in times]
