"""The suites. Each gives the cases of one op, the most telling first, and `suite_cases` is the way in.

Most are grids that work for any op. `models` adds real models' shapes, and `generated` some that Hypothesis drew.
"""

from collections.abc import Callable, Iterable, Iterator

from moeverify.cases import grids
from moeverify.cases.case import Case
from moeverify.errors import unknown
from moeverify.ops import case_type, op_named, parse_case
from moeverify.suites.generated import generated_case_ids
from moeverify.suites.models import bench_case_ids, model_case_ids

_NIGHTLY_SEEDS = (1, 2, 3)

DEFAULT_SUITE = "standard"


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


def models(case_type: type[Case]) -> Iterator[Case]:
    return _of_op(case_type, model_case_ids())


def bench(case_type: type[Case]) -> Iterator[Case]:
    return _of_op(case_type, bench_case_ids())


def nightly(case_type: type[Case]) -> Iterator[Case]:
    yield from standard(case_type)
    yield from grids.far_offsets(case_type, "far_transposed")
    yield from (case.but(seed=seed) for case in grids.crossed(case_type) for seed in _NIGHTLY_SEEDS)
    yield from models(case_type)


def _of_op(case_type: type[Case], case_ids: Iterable[str]) -> Iterator[Case]:
    return (parse_case(case_id) for case_id in case_ids if case_id.startswith(f"{case_type.op}:"))


SUITES: dict[str, Callable[[type[Case]], Iterable[Case]]] = {
    suite.__name__: suite for suite in (smoke, standard, models, nightly, bench)
}


def suite_cases(suite: str, op: str) -> list[Case]:
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    return list(dict.fromkeys(SUITES[suite](case_type(op))))


def built_in_kernel(op: str) -> str:
    return op_named(op).built_in
