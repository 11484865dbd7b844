import itertools
from functools import cache

import pytest

from moeverify.cases.case import PROPERTIES
from moeverify.cases.pairwise import levels_of, nearest_holding, pairs_in
from moeverify.ops import case_type, op_names
from moeverify.results.kernel_info import KernelInfo
from moeverify.runs.catalogue import suite_cases
from moeverify.runs.selection import Selection
from moeverify_suites.generated import generated_case_ids

pytestmark = pytest.mark.parametrize("op", op_names())


@cache
def standard(op):
    return suite_cases("standard", op)


def values(op, name):
    return {getattr(case, name) for case in standard(op)}


def test_every_pair_of_levels_that_can_meet_does(op):
    levels = levels_of(case_type(op))
    contiguous = [case for case in standard(op) if case.layout == "contiguous"]
    covered = set().union(*(pairs_in(case, list(levels)) for case in contiguous))
    for first, second in itertools.combinations(levels, 2):
        for pair in itertools.product(((first, a) for a in levels[first]), ((second, b) for b in levels[second])):
            assert frozenset(pair) in covered or nearest_holding(case_type(op)(), dict(pair), levels) is None, pair


def test_the_boundaries_are_there(op):
    domains = case_type(op).domains()
    for name, domain in domains.items():
        assert values(op, name) >= {*domain.levels, *domain.edges}, name
    assert values(op, "T") >= {0, 1, 16, 17, 129}
    assert values(op, "sequence") == set(domains["sequence"].choices)
    assert sum(case.layout == "far" for case in standard(op)) == len(case_type(op).operands)
    if len(case_type(op).dimensions()) < 2 or case_type(op).lacks:  # The rest is for a product on sorted routes.
        return
    assert values(op, "T") >= {0, 1, 15, 16, 17, 127, 128, 129}
    assert values(op, "E") >= {1, 513, 896}
    assert values(op, "top_k") >= {1, 6, 16}
    assert any(case.top_k == case.E > 8 for case in standard(op))
    assert values(op, "sequence") >= {*PROPERTIES, "cold", "refill", "grow", "stream", "graph", "configs"}
    assert "constant" in values(op, "data")
    assert {case.strided for case in standard(op) if case.layout == "far"} == set(case_type(op).operands)
    assert max(case.cost().output_bytes for case in standard(op)) > 1 << 32
    assert max(case.routes // case.block_size_m for case in standard(op)) > 65_535


def test_hypothesis_has_drawn_its_cases(op):
    assert any(case_id.startswith(f"{op}:") for case_id in generated_case_ids())


def test_no_case_sets_a_field_in_vain(op):
    assert [case.id for case in suite_cases("nightly", op) if not case.is_meaningful()] == []


def test_a_plain_kernel_keeps_its_coverage(op):
    kernel = KernelInfo("plain", [*case_type(op).operands, "topk_ids", "topk_weights"])
    cases = Selection().cases({op: kernel})
    assert not any(map(kernel.obstacle, cases))
    # quantize repeats its corner cases for each format and rule, which are options.
    assert len(cases) > (0.7 if op == "quantize" else 0.8) * len(standard(op))


def test_shards_divide_the_suite(op):
    whole = Selection(suites=["smoke"]).cases({op: None})
    parts = [Selection(suites=["smoke"], shard=f"{index}/3").cases({op: None}) for index in (1, 2, 3)]
    assert all(parts)
    assert sorted(map(str, itertools.chain(*parts))) == sorted(map(str, whole))
