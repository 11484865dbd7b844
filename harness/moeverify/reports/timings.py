"""The table of timings."""

from collections.abc import Iterable

from moeverify.reports.table import Table
from moeverify.results.result import Result
from moeverify.results.timing import Timing

_COLUMNS = ("case", "kernel", "time, us", "95% interval", "TFLOP/s", "GB/s", "of roofline", "PyTorch, us", "speed-up")


def timings(results: Iterable[Result]) -> Table:
    timed = [(result, result.timing) for result in results if result.timing]
    rows = [(result.case, result.kernel, *_figures(timing), _manner(timing)) for result, timing in timed]
    baselines = dict.fromkeys(f"{result.op}: {timing.baseline}." for result, timing in timed if timing.baseline)
    explanation = f"Medians, with a cold cache. The PyTorch baselines: {' '.join(baselines) or 'none.'}"
    return Table("Timing", (*_COLUMNS, "how"), rows, explanation)


def _figures(timing: Timing) -> tuple[str, ...]:
    other, share = timing.baseline_microseconds, timing.roofline_share
    return (
        f"{timing.microseconds:.1f}",
        " to ".join(f"{end:.1f}" for end in timing.interval) or "-",
        f"{timing.tflops:.1f}" if timing.flops else "-",
        f"{timing.gigabytes_per_second:.0f}" if timing.useful_bytes else "-",
        "-" if share is None else f"{share:.0%} ({timing.limited_by})",
        *((f"{other:.1f}", f"{other / timing.microseconds:.2f}") if other else ("-", "-")),
    )


def _manner(timing: Timing) -> str:
    remarks = [timing.method]
    if timing.baseline_microseconds and timing.baseline_method != timing.method:
        remarks.append(f"PyTorch {timing.baseline_method}")
    if timing.is_launch_only:
        remarks.append("launch only")
    if timing.rounds and not timing.is_stable:
        remarks.append("unstable")
    return ", ".join([*remarks, *([f"config {timing.config}"] if timing.config else [])])
