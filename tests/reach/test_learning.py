"""The default suite takes further cases from the conditions in a kernel's source."""

import subprocess
import sys
from contextlib import closing

import pytest

from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.runner.planning import Planner, assignment_for
from moeverify.runner.selection import Selection
from moeverify.suites import buckets, suite_cases, suite_for


@pytest.fixture(scope="module")
def learned(subject):
    with closing(Planner(Conditions())) as planner:
        yield lambda name: planner.kernels_of_each([subject(f"dispatching:{name}")], [], learns=True)[0]["dgrad"]


@pytest.mark.parametrize(
    "name",
    [
        "in_a_window",
        "in_one_entry_of_a_table",
        "in_one_row_of_a_search",
        "in_one_arm_of_a_match",
        "on_whole_chunks",
        "on_a_remainder_and_a_dtype",
        "in_nested_helpers",
        "on_an_experts_count",
        "in_a_device_function",
    ],
)
def test_a_learned_case_takes_a_narrow_path(learned, checker, name):
    kernel = learned(name)
    assert any(checker.check(kernel, parse_case(case)).status == "mismatch" for case in kernel.learned)


def test_both_sides_of_each_limit_are_tried(learned):
    assert {parse_case(case).T for case in learned("in_a_window").learned} == {700, 701, 710, 711}


def test_a_kernel_without_conditions_on_its_sizes_gets_no_more_cases(learned):
    assert learned("sound").learned == []


def test_a_stated_limit_is_reached_but_not_passed_and_one_that_costs_too_much_is_reported(learned, checker):
    kernel = learned("states_its_limits")
    cases = list(map(parse_case, kernel.learned))
    assert (max(case.N for case in cases), max(case.K for case in cases)) == (5000, 3000)
    assert {checker.check(kernel, case).status for case in cases} == {"passed"}
    assert "dgrad:T=3000001," in " ".join(kernel.caveats("dgrad"))


def test_shards_divide_the_same_learned_cases(learned):
    shards = [assignment_for(Selection(shard=f"{n}/2"), {"dgrad": learned("in_nested_helpers")}) for n in (1, 2)]
    assert shards[0].shard.whole == shards[1].shard.whole
    assert set(learned("in_nested_helpers").learned) <= {*shards[0].planned, *shards[1].planned}


def test_each_worker_of_a_users_pytest_learns_the_same_cases(tmp_path, subject):
    spec = subject("dispatching:in_a_window")
    (tmp_path / "test_it.py").write_text(f"import moeverify\ntest_it = moeverify.as_test({spec!r})\n")
    command = [sys.executable, "-m", "pytest", "-pmoeverify.plugin", "-q", "-n2", "-k", "701 or 711"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "3 failed, 1 passed" in done.stdout.splitlines()[-1]


def test_a_kernel_that_shows_no_source_gets_every_bucket_instead(learned, checker):
    hidden, shown = (suite_for("standard", "dgrad", learned(name)) for name in ("without_source", "sound"))
    assert len(hidden) - len(shown) == (len(buckets.TOKEN_BUCKETS) - 1) * len(buckets.EXPERTS_AND_TOP_K)
    (case,) = (case for case in hidden if (case.E, case.top_k, case.T) == (256, 8, 48))
    assert checker.check(learned("without_source"), case).status == "mismatch"
    assert {case.T for case in shown} >= set(buckets.TOKEN_BUCKETS)
    assert {(case.E, case.top_k) for case in shown} >= set(buckets.EXPERTS_AND_TOP_K.values())


def test_a_product_that_overflows_before_its_gate_fails_although_its_rounding_is_declared(check):
    (case,) = (case for case in suite_cases("standard", "dgrad") if (case.data, case.dtype) == ("overflow", "fp16"))
    assert check("dispatching:rounds_before_its_gate", case.but(data="positive").id).status == "passed"
    assert check("dispatching:sound", case.id).status == "passed"
    assert "rounded to fp16 before its gate" in check("dispatching:rounds_before_its_gate", case.id).message


def test_an_address_is_used_again_only_once_the_kernel_has_let_it_go(check):
    names = ("keeps_weights_by_address", "holds_the_weights_that_it_keeps")
    assert [check(f"dispatching:{name}", "dgrad:sequence=recycled").cause for name in names] == ["stale input", None]
    assert check(f"dispatching:{names[1]}", "dgrad:sequence=recycled").status == "passed"
