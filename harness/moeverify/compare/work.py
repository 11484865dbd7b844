"""How the simulator's counts changed. They are exact, so one run of each side is enough."""

from collections.abc import Iterator

from moeverify.outcome import Status
from moeverify.records.comparison import Difference
from moeverify.records.result import Result
from moeverify.records.work import COUNTERS, Work

# Almost any edit moves a count a little.
_LEAST_RISE = 1.05


def work_rises(before: Result, after: Result) -> Iterator[Difference]:
    """One kind of instruction is often traded for another, so only their sum can regress."""
    for old, new in _pairs(before, after):
        was, now = _totals(old), _totals(new)
        risen = (name for name in was if now[name] > _LEAST_RISE * was[name])
        yield from (Difference.at(after, _title(name, new), was[name], now[name]) for name in risen)


def work_changes(before: Result, after: Result) -> Iterator[Difference]:
    for old, new in _pairs(before, after):
        changed = (name for name in COUNTERS if old.total(name) != new.total(name))
        yield from (Difference.at(after, _title(name, new), old.total(name), new.total(name)) for name in changed)


def _pairs(before: Result, after: Result) -> list[tuple[Work, Work]]:
    if before.arch != after.arch or not (before.status is after.status is Status.PASSED):
        return []
    if len(before.work) == len(after.work) == 1:  # Even if its one config has changed.
        return [(before.work[0], after.work[0])]
    return [(old, new) for old in before.work for new in after.work if old.config == new.config]


def _totals(work: Work) -> dict[str, int]:
    return {
        "matrix_flops": work.total("matrix_flops"),
        "global_bytes": work.global_bytes,
        "scratch_bytes": work.total("scratch_bytes"),
        "instructions": sum(work.total(name) for name in COUNTERS if name.endswith("instructions")),
    }


def _title(counter: str, work: Work) -> str:
    return counter.replace("_", " ") + (f" under {work.config}" if work.config else "")
