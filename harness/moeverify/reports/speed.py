"""Timings as a table, on a roofline, and against the number of tokens."""

from collections.abc import Iterable, Iterator

from moeverify.cases.case import Case
from moeverify.records.part import Label
from moeverify.records.result import Result
from moeverify.records.timing import Ceilings, Timing
from moeverify.reports.figures import Chart, Figure, Series, Table
from moeverify.reports.report import Report
from moeverify.reports.summary import grouped

_COLUMNS = ("case", "kernel", "time, us", "95% interval", "TFLOP/s", "GB/s", "of roofline", "PyTorch, us", "speed-up")

Timed = list[tuple[Result, Timing]]


def timings(results: Iterable[Result], slowest_first: bool = False) -> Table:
    timed = [(result, result.timing) for result in results if result.timing]
    if slowest_first:
        timed.sort(key=_slowness, reverse=True)
    rows = [(result.case, result.kernel, *_figures(timing), _manner(timing)) for result, timing in timed]
    baselines = dict.fromkeys(f"{result.op}: {timing.baseline}." for result, timing in timed if timing.baseline)
    explanation = f"Medians, with a cold cache. The PyTorch baselines: {' '.join(baselines) or 'none.'}"
    if any((timing.roofline_share or 0) > 1 for _, timing in timed):
        explanation += (
            " A share over 100% means that the kernel beats PyTorch's best, or that another program used the GPU while "
            "the ceilings were measured."
        )
    title = "Timing, the furthest from the roofline first" if slowest_first else "Timing"
    return Table(title, (*_COLUMNS, "how"), rows, explanation)


def slowest(results: Iterable[Result]) -> dict[str, Result]:
    """By the words that say in which sense."""
    timed = [(result, result.timing) for result in results if result.timing]
    found = {}
    if len(timed) > 1:
        result, timing = max(timed, key=_slowness)
        if timing.roofline_share is not None:
            found[f"Furthest from the roofline, at {timing.roofline_share:.0%}"] = result
        result, timing = max(timed, key=lambda pair: pair[1].microseconds)
        found[f"Longest, at {timing.microseconds:.1f} us"] = result
    return found


def _slowness(pair: tuple[Result, Timing]) -> tuple[float, float]:
    share = pair[1].roofline_share
    return 1 / share if share else 0, pair[1].microseconds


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


def speed_figures(report: Report, label: Label) -> list[Figure]:
    timed = [(result, result.timing) for result in report.by_label[label] if result.timing]
    ceilings = next((part.ceilings for part in report.run.parts_under(label) if part.ceilings), None)
    figures = []
    for op, own in sorted(grouped(timed, lambda pair: pair[0].op).items()):
        if products := [(result, timing) for result, timing in own if timing.flops and timing.useful_bytes]:
            figures.append(Figure(f"{op}: roofline", {"": _roofline(products, ceilings)}))
        longest_first = sorted(_curves(report, own), key=lambda item: -len(item[1]))
        shapes = [shape.split(", ") for shape, _ in longest_first]
        shared = [entry for entry in shapes[0] if all(entry in shape for shape in shapes)]
        # A view is named by what sets it apart, which would be lost at the end of a long id.
        names = [", ".join(entry for entry in shape if entry not in shared) for shape in shapes]
        charts = (_against_tokens(report, some) for _, some in longest_first)
        views = dict(zip((name or "the defaults" for name in names), charts, strict=True))
        figures.append(Figure(f"{op}: time against tokens", views, ", ".join(shared)))
    return figures


def _roofline(timed: Timed, ceilings: Ceilings | None) -> Chart:
    def point(result: Result, timing: Timing, microseconds: float) -> tuple[float, float, str]:
        tflops = timing.flops / microseconds / 1e6
        return timing.flops / timing.useful_bytes, tflops, f"{tflops:.3g} TFLOP/s, {microseconds:.1f} us\n{result.case}"

    kernels = grouped(timed, lambda pair: pair[0].kernel).items()
    series = [Series(kernel, "dots", [point(r, t, t.microseconds) for r, t in own]) for kernel, own in kernels]
    baselines = [point(r, t, t.baseline_microseconds) for r, t in _one_a_case(timed) if t.baseline_microseconds]
    intensities = [timing.flops / timing.useful_bytes for _, timing in timed]
    roofs = _roofs(ceilings, min(intensities), max(intensities)) if ceilings else ()
    series.append(Series("PyTorch", "reference dots", baselines))
    result, timing = max(timed, key=_slowness)
    if len(timed) > 1 and timing.roofline_share is not None:
        series.append(Series("furthest from the roofline", "ring", [point(result, timing, timing.microseconds)]))
    return Chart("FLOPs per byte", "TFLOP/s", [*series, *roofs])


def _roofs(ceilings: Ceilings, least: float, most: float) -> Iterator[Series]:
    slope = ceilings.gigabytes_per_second / 1e3
    for name, tflops in (("bf16", ceilings.bf16_tflops), ("FP8", ceilings.fp8_tflops)):
        if tflops:
            ridge = tflops / slope
            corners = (min(least, ridge) / 2, ridge, 2 * max(most, ridge))
            yield Series(f"{name} ceiling", "limit", [(x, min(tflops, slope * x), "") for x in corners])


def _against_tokens(report: Report, timed: Timed) -> Chart:
    def points(some: Timed, name: str) -> list[tuple[float, float, str]]:
        times = ((result.case, getattr(timing, name)) for result, timing in some)
        return sorted((report.case(case).T, time, f"{time:.1f} us\n{case}") for case, time in times if time)

    kernels = grouped(timed, lambda pair: pair[0].kernel).items()
    series = [
        *(Series(kernel, "line", points(own, "microseconds")) for kernel, own in kernels),
        Series("PyTorch", "reference line", points(_one_a_case(timed), "baseline_microseconds")),
        Series("roofline", "limit", points(_one_a_case(timed), "floor_microseconds")),
    ]
    return Chart("tokens", "time, us", series)


def _one_a_case(timed: Timed) -> Timed:
    """The kernels on a case share its baseline."""
    return list({result.case: (result, timing) for result, timing in timed}.values())


def _curves(report: Report, timed: Timed) -> Iterator[tuple[str, Timed]]:
    """The sort block usually grows with the tokens. It splits a curve only if some tokens were timed under several."""
    for shape, some in grouped(timed, lambda pair: _without(report.case(pair[0].case), "block_size_m=")).items():
        cases = {report.case(result.case) for result, _ in some}
        if len({case.T for case in cases}) == len(cases):
            yield shape, some
        else:
            yield from grouped(some, lambda pair: _without(report.case(pair[0].case))).items()


def _without(case: Case, *more: str) -> str:
    entries = case.id.partition(":")[2].split(",")
    return ", ".join(entry for entry in entries if not entry.startswith(("T=", "gen=", *more)))
