import itertools
import math
from functools import cache

import pytest

from moeverify.cases.case import PROPERTIES
from moeverify.ops import case_type, op_names
from moeverify.records.kernel_info import KernelInfo
from moeverify.runner.selection import Selection
from moeverify.suites import generated_case_ids, suite_cases

pytestmark = pytest.mark.parametrize("op", op_names())


@cache
def standard(op):
    return suite_cases("standard", op)


def values(op, name):
    return {getattr(case, name) for case in standard(op)}


def cannot_meet(op, pair):
    """Stated here, because the suite's own search would excuse every pair that it had failed to place."""
    one_route = 1 in (pair.get("top_k"), pair.get("E"))
    has_betas = pair.get("situ_beta", 4.0) != 4.0 or pair.get("situ_linear_beta", 25.0) != 25.0
    has_no_gated_sum = False in (pair.get("doweight"), pair.get("reduce"))
    has_limit = pair.get("swiglu_limit") is not None
    return (
        pair.get("top_k", 1) > pair.get("E", math.inf)
        or pair.get("inter_dim_pad", 0) >= pair.get("I", math.inf)
        or (one_route and (pair.get("grad_per_route") or pair.get("input_per_route")))
        # Only situv2 has betas, and it has no limit.
        or (has_betas and (has_limit or pair.get("activation", "situv2") != "situv2"))
        or (has_limit and pair.get("activation") == "situv2")
        # Stage 2's routes cancel by their gates, in a token's sum.
        or (op == "stage2" and pair.get("data") == "cancel" and (one_route or has_no_gated_sum))
        or pair == {"num_groups": 1, "topk_groups": 3}
        or pair == {"out_mode": "atomic", "reduce": False}
    )


def test_every_pair_of_levels_that_can_meet_does(op):
    levels = {name: domain.levels for name, domain in case_type(op).domains().items() if domain.levels}
    contiguous = [case for case in standard(op) if case.layout == "contiguous"]
    assert len(levels) > 1
    for first, second in itertools.combinations(levels, 2):
        met = {(getattr(case, first), getattr(case, second)) for case in contiguous}
        for a, b in itertools.product(levels[first], levels[second]):
            assert ((a, b) in met) != bool(cannot_meet(op, {first: a, second: b})), {first: a, second: b}


def test_the_boundaries_are_there(op):
    domains = case_type(op).domains()
    for name, domain in domains.items():
        assert values(op, name) >= {*domain.levels, *domain.edges}, name
    assert values(op, "T") >= {0, 1, 16, 17, 129}
    assert values(op, "sequence") == set(domains["sequence"].choices)
    assert sum(case.layout == "far" for case in standard(op)) == len(case_type(op).operands)
    if op not in ("dgrad", "stage1", "stage2", "wgrad"):  # The rest is for a product on sorted routes.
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
