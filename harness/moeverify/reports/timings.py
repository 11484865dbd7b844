"""The table of timings."""

from collections.abc import Iterable

from moeverify.reports.table import Table
from moeverify.results.result import Result


def timings(results: Iterable[Result]) -> Table:
    rows = []
    baselines: dict[str, None] = {}
    for result in results:
        if timing := result.timing:
            other = timing.baseline_microseconds
            compared = (f"{other:.1f}", f"{other / timing.microseconds:.2f}") if other else ("-", "-")
            rows.append((result.case, f"{timing.microseconds:.1f}", f"{timing.tflops:.1f}", *compared))
            baselines[f"{result.op}: {timing.baseline}."] = None
    columns = ("case", "time, us", "TFLOP/s", "PyTorch, us", "speed-up")
    return Table("Timing", columns, rows, f"Medians, with a cold cache. The PyTorch baselines: {' '.join(baselines)}")
