"""The simulator's counts, arranged to show where a kernel wastes work."""

from collections.abc import Iterable, Sequence

from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.records.work import LaunchCounts, Work
from moeverify.reports.figures import Table
from moeverify.reports.summary import grouped

_INSTRUCTIONS = ("matrix", "vector", "scalar", "LDS", "memory")
_COUNTS = (*_INSTRUCTIONS, "global, B", "scratch, B")
_WASTE = ("arithmetic needed", "bytes / least")
_EXPLANATION = (
    "These are counts from the simulator, and not times. They are of each passing case's first call. "
    "The first five count instructions, once for each wave. 'Arithmetic needed' is the share of the matrix "
    "instructions' arithmetic that was not padding. 'Bytes / least' divides the global bytes that lanes moved, before "
    "any cache, by the size of the operands and the output."
)


def work_tables(results: Iterable[Result]) -> list[Table]:
    calls = [(result, work) for result in results if result.status is Status.PASSED for work in result.work]
    kernels = grouped(calls, lambda call: call[0].kernel).items()
    totals = [(name, str(len(own)), *_figures([work for _, work in own])) for name, own in sorted(kernels)]
    launches = [(result.kernel, launch) for result, work in calls for launch in work.launches]
    functions = sorted(grouped(launches, lambda pair: (pair[0], pair[1].name)).items())
    each = [(*key, str(len(own)), *_counts([launch for _, launch in own])) for key, own in functions]
    calls.sort(key=lambda call: -(call[1].traffic_ratio or 0))
    cases = [(result.case, result.kernel, *_figures([work]), work.config or "") for result, work in calls]
    return [
        Table("Work counted", ("kernel", "calls", *_COUNTS, *_WASTE), totals, _EXPLANATION),
        Table("Work by function", ("kernel", "function", "launches", *_COUNTS), each),
        Table("Work by case, the most wasteful first", ("case", "kernel", *_COUNTS, *_WASTE, "config"), cases, "", 1),
    ]


def work_lines(result: Result) -> list[str]:
    launches = (launch for work in result.work for launch in work.launches)
    described = ((one.name, zip(_COUNTS, _counts([one]), strict=True)) for one in launches)
    return [f"counted in {name}: {'; '.join(map(' '.join, counts))}" for name, counts in described]


def _figures(calls: Sequence[Work]) -> tuple[str, ...]:
    whole = Work(
        [launch for work in calls for launch in work.launches],
        sum(work.needed_flops for work in calls if work.needed_share is not None),
        sum(work.least_bytes for work in calls),
    )
    share, ratio = whole.needed_share, whole.traffic_ratio
    return *_counts(whole.launches), "-" if share is None else f"{share:.1%}", "-" if ratio is None else f"{ratio:.2f}"


def _counts(launches: list[LaunchCounts]) -> tuple[str, ...]:
    work = Work(launches, 0, 0)
    instructions = (work.total(f"{kind.lower()}_instructions") for kind in _INSTRUCTIONS)
    return tuple(map(str, (*instructions, work.global_bytes, work.total("scratch_bytes"))))
