"""The suites. Each gives the cases of one op, the most telling first, and `suite_cases` is the way in.

Most are grids that work for any op. `models` adds real models' shapes, and `generated` some that Hypothesis drew.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from moeverify.cases import grids
from moeverify.cases.case import Case
from moeverify.errors import unknown
from moeverify.ops import case_type, op_named, parse_case
from moeverify.records.kernel_info import KernelInfo
from moeverify.suites import buckets
from moeverify.suites.models import bench_case_ids, model_case_ids

_NIGHTLY_SEEDS = (1, 2, 3)

GENERATED = Path(__file__).with_name("generated.txt")
DEFAULT_SUITE = "standard"
# Those that also have the cases which a kernel's source calls for.
LEARNING_SUITES = ("standard", "nightly")


def smoke(case_type: type[Case]) -> Iterator[Case]:
    yield from grids.each_level(case_type)
    yield from (case_type().near(T=tokens, data="exact") for tokens in (0, 1))
    yield case_type().near(T=150, routing="hot", data="rounding", block_size_m=16)
    # A second call on other routing: a stale cache, or an output that is used again.
    yield case_type().near(data="exact", sequence="refill")
    ragged = {name: case_type.domains()[name].levels[-1] for name in case_type.dimensions()}
    yield case_type().near(T=9, E=7, top_k=6, data="rounding", layout="odd").but(**ragged)


def standard(case_type: type[Case]) -> Iterator[Case]:
    yield from smoke(case_type)
    yield from grids.layouts(case_type)
    yield from grids.far_offsets(case_type, "far")
    yield from grids.sequences(case_type)
    yield from case_type.special_cases()
    yield from grids.boundaries(case_type)
    yield from grids.opt_ins(case_type)
    yield from grids.aligned(case_type)
    yield from grids.crossed(case_type)
    yield from _of_op(case_type, generated_case_ids())
    yield from grids.many_tiles(case_type)
    yield from grids.dense(case_type)
    yield from buckets.each_once(case_type)
    yield from buckets.every_pair(case_type)


def models(case_type: type[Case]) -> Iterator[Case]:
    return _of_op(case_type, model_case_ids())


def bench(case_type: type[Case]) -> Iterator[Case]:
    return _of_op(case_type, bench_case_ids())


def nightly(case_type: type[Case]) -> Iterator[Case]:
    yield from standard(case_type)
    yield from grids.far_offsets(case_type, "far_transposed")
    yield from (case.but(seed=seed) for case in grids.crossed(case_type) for seed in _NIGHTLY_SEEDS)
    yield from buckets.every_pair(case_type, buckets.LARGE_BUCKETS)
    yield from models(case_type)


def generated_case_ids() -> list[str]:
    return GENERATED.read_text(encoding="utf-8").split()


def _of_op(case_type: type[Case], case_ids: Iterable[str]) -> Iterator[Case]:
    return (parse_case(case_id) for case_id in case_ids if case_id.startswith(f"{case_type.op}:"))


SUITES: dict[str, Callable[[type[Case]], Iterable[Case]]] = {
    suite.__name__: suite for suite in (smoke, standard, models, nightly, bench)
}


def suite_cases(suite: str, op: str) -> list[Case]:
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    return list(_made(suite, op))


@cache
def _made(suite: str, op: str) -> dict[Case, None]:
    return dict.fromkeys(SUITES[suite](case_type(op)))


def suite_for(suite: str, op: str, kernel: KernelInfo) -> list[Case]:
    """A kernel whose source shows how it dispatches gets the cases learned from that, in place of most buckets."""
    cases, kind = suite_cases(suite, op), case_type(op)
    if suite == DEFAULT_SUITE and kernel.shows_source:
        needless = set(buckets.every_pair(kind)) - set(buckets.each_once(kind))
        cases = [case for case in cases if case not in needless]
    return [*kernel.fitted(cases), *(map(parse_case, kernel.learned) if suite in LEARNING_SUITES else ())]


def built_in_kernel(op: str) -> str:
    return op_named(op).built_in
