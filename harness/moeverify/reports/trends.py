"""How earlier runs went."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from moeverify.reports.figures import Chart, Figure, Series, Table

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
