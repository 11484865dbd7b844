from contextlib import closing
from dataclasses import replace

import pytest

from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.grouping import groups_of
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.html import html
from moeverify.reports.terminal import closing_lines
from moeverify.runner.checker import Checker
from moeverify_suites.scorecard import SPECIMENS


@pytest.fixture
def explained(checker):
    return lambda name, case_id: checker.check(checker.describe(SPECIMENS[name].spec), parse_case(case_id))


def test_errors_are_located_by_tile(check):
    found = check("conditional:drops_tail_of_later_slots", "wgrad:K=161,data=exact").explanation
    assert found.cause == "K tail dropped"
    assert found.places["k"] == "128-160 (33 of 161); tile 1 of width 128, the last and partial one"
    assert (found.worst[0].actual, 256 <= float(found.worst[0].bound_share) <= 512) == ("0", True)
    assert {row[:50] for row in found.heat_map.cells} == {"." * 50}
    assert all(row[51:].replace(".", "").isdigit() for row in found.heat_map.cells)


def test_a_dropped_tail_names_every_tile_that_would_drop_it(check):
    message = check("conditional:drops_tail_of_later_slots", "wgrad:K=161,data=exact").message
    assert "from K = 128 on, as with whole tiles of 64 or 128" in message


def test_errors_are_located_by_slot_and_by_expert(explained):
    places = explained("stage2_sums_eight_slots_at_most", "stage2:T=20,E=12,top_k=9,routing=dropped").explanation.places
    assert places["slot"].startswith("8 (1 of 9)")
    places = explained("stage1_scans_512_experts", "stage1:T=12,E=513,D=32,I=32").explanation.places
    assert places["expert"].startswith("512 (1 of")


def test_padding_that_is_summed_is_named(check):
    assert check("plain:reads_padding", "wgrad:gated=0").cause == "padding summed"


def test_a_factor_of_two_points_to_the_fp8_flavours(machine):
    with closing(Checker(machine, Conditions("gfx942"))) as checker:
        result = checker.check(checker.describe(SPECIMENS["stage2_reads_fnuz_as_fn"].spec), parse_case("stage2:"))
    assert "as when FNUZ bytes are read as FN" in result.message


def test_a_case_too_small_to_tell_causes_apart_names_none(check):
    found = check("plain:ignores_gates", "wgrad:T=1,E=1,N=1,K=1,data=exact").explanation
    assert (found.cause, "gates ignored" in found.fits) == (None, True)


def test_failures_of_one_cause_are_one_group(check, machine):
    named = check("plain:ignores_gates", "wgrad:")
    vague = check("plain:ignores_gates", "wgrad:T=1,E=1,N=1,K=1,data=exact")
    many = [replace(named, case=parse_case(f"wgrad:T={tokens}").id) for tokens in range(2, 401)]
    raised = [
        Result(
            f"wgrad:T={n}", "wgrad", named.kernel, "a", "a", "device", Status.ERROR, f"raised KeyError: {n} (at k.py:7)"
        )
        for n in (9, 4)
    ]
    results = [*many, vague, *raised]
    groups = [(group.cause, len(group.members), group.smallest) for group in groups_of(results)]
    assert groups == [("gates ignored", 400, vague), (None, 2, raised[1])]
    run = Run("moeverify run", "now", None, machine, {}, [result.case for result in results], results=results)
    lines = closing_lines(run)
    assert "400 cases of ignores_gates: gates ignored" in "\n".join(lines)
    assert len(lines) < 25
    assert html(run).count('aria-label="Error heat map"') == 1
