"""Which times of two runs may be compared, and how they changed."""

from collections import Counter
from collections.abc import Sequence

from moeverify.compare.environment import gpu_kinds
from moeverify.records.comparison import TimeChange
from moeverify.records.result import Result
from moeverify.records.rounds import Change, change, typical
from moeverify.records.run import Run
from moeverify.records.timing import GRAPH, Timing


def time_changes(base: Run, new: Run, pairs: Sequence[tuple[Result, Result]]) -> tuple[list[TimeChange], list[str]]:
    """With remarks on the times that were left out."""
    fair, obstacles = [], Counter[str]()
    for before, after in pairs:
        if before.timing and after.timing:
            if obstacle := _obstacle(base, new, before, after):
                obstacles[obstacle] += 1
            else:
                fair.append((after, before.timing, after.timing))
    changes = [
        TimeChange(r.case, r.op, r.kernel, r.arch, old.microseconds, now.microseconds, _change(old, now, len(fair)))
        for r, old, now in fair
    ]
    remarks = [f"Times not compared, because {obstacle}: {count}." for obstacle, count in obstacles.items()]
    return sorted(changes, key=lambda timing: -timing.ratio), remarks


def _obstacle(base: Run, new: Run, before: Result, after: Result) -> str | None:
    assert before.timing
    assert after.timing
    old, now = _devices(base, before), _devices(new, after)
    if old != now or len(now) > 1 or (before.arch, before.evidence) != (after.arch, after.evidence):
        return f"the hardware is unlike ({' or '.join(old) or before.arch}, then {' or '.join(now) or after.arch})"
    if before.formats != after.formats:
        return f"the formats are unlike ({before.formats}, then {after.formats})"
    if before.timing.method != after.timing.method:
        return f"the methods are unlike ({before.timing.method}, then {after.timing.method})"
    if before.timing.is_launch_only != after.timing.is_launch_only:
        return "only one of them leaves out the adapter's own work"
    return None


def _devices(run: Run, result: Result) -> list[str]:
    gpus = (gpu for part in run.parts_under(result.label) for gpu in part.machine.gpus)
    return gpu_kinds(gpu for gpu in gpus if gpu.arch == result.arch)


def _change(before: Timing, after: Timing, comparisons: int) -> Change:
    """PyTorch ran beside the kernel. If it changed as much, the machine may be what changed."""
    found = change(before.rounds, after.rounds, comparisons)
    # An eager baseline's time is largely the host's.
    is_control = before.baseline == after.baseline and before.baseline_method == after.baseline_method == GRAPH
    if found not in (Change.SLOWER, Change.FASTER) or not is_control:
        return found
    if change(before.baseline_rounds, after.baseline_rounds, comparisons) is not found:
        return found
    factor = typical(before.baseline_rounds) / typical(after.baseline_rounds)
    levelled = [[time * factor for time in times] for times in after.rounds]
    return found if change(before.rounds, levelled, comparisons) is found else Change.UNDECIDED
