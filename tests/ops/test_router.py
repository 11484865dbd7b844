"""The router: its reference, and which choices and gates pass."""

import pytest
import torch

import moeverify
import moeverify_references as ref
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem
from moeverify.suites import suite_cases


def draw(case):
    return draw_problem(case, torch.device("cpu"), torch.float8_e4m3fn)


def verdict(logits, gates, ids, **options):
    returned = torch.tensor([gates]), torch.tensor([ids])
    return moeverify.verify(returned, logits=torch.tensor([logits]), top_k=len(ids), **options)


def test_the_reference_ranks_groups_and_biases_only_the_choice():
    scores, bias = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]]), torch.tensor([0, 0, 0, 0.2, 0, 0])
    options = {"scoring": "sigmoid", "num_groups": 3, "renormalize": True, "scaling_factor": 11}
    gates, ids = ref.router(scores.logit(), 2, bias=bias, **options)
    assert (ids.tolist(), gates.tolist()) == ([[3, 2]], [pytest.approx([5, 6])])
    assert ref.router(scores.logit(), 2, **options)[1].tolist() == [[0, 1]]


def test_each_case_passes_the_reference_in_any_order_but_not_an_ignored_option():
    for case in (case for case in suite_cases("standard", "router") if 0 < case.T < 1000):
        problem = draw(case)
        assert problem.accepts([tensor.flip(1) for tensor in problem.reference()]), case
        has_room = case.data != "tied" and case.T > 1 and 1 < case.top_k < case.E // case.num_groups - 1
        # A softmax over the chosen logits sums to 1 already.
        for name in ("scoring", "bias", "scaling_factor", *["renormalize"] * (not case.score_after_top_k)):
            if has_room and not case.is_default(name):
                ignored = draw(case.but(**{name: getattr(type(case), name)}))
                assert not problem.accepts(ignored.reference()), (name, case.id)


@pytest.mark.parametrize(("gap", "passes"), [(0.0, True), (1e-7, True), (1e-4, False)])
def test_the_lesser_of_two_experts_passes_only_within_rounding_of_a_tie(gap, passes):
    logits = [0.0, gap, -1.0]
    assert bool(verdict(logits, [float(torch.tensor(logits).softmax(0)[0])], [0])) == passes


def test_tied_groups_may_go_either_way_but_not_both():
    options = {"scoring": "sigmoid", "num_groups": 2}
    gates = torch.tensor([1.0, 0.0]).sigmoid().tolist()
    assert all(verdict([1.0, 0.0, 1.0, 0.0], gates, ids, **options) for ids in ([0, 1], [2, 3]))
    assert "wrong groups" in verdict([1.0, 0.0, 1.0, 0.0], gates[:1] * 2, [0, 2], **options).message


def test_a_kept_group_need_not_be_used():
    # The third group is among the best two, so the choice of expert 3 passes over its expert 4.
    logits, options = [3.0, -9.0, 1.0, 0.5, 2.0, -9.0], {"scoring": "sigmoid", "num_groups": 3, "topk_groups": 2}
    gates = torch.tensor(logits).sigmoid()
    assert [bool(verdict(logits, gates[ids].tolist(), ids, **options)) for ids in ([0], [0, 4], [0, 2], [0, 1])] == [
        *(True, True, False, False)
    ]


@pytest.mark.parametrize(("ids", "words"), [([0, 0], "twice"), ([0, 2], "no expert's"), ([0, -1], "no expert's")])
def test_impossible_ids_are_named(ids, words):
    assert words in verdict([0.0, 0.0], [0.5, 0.5], ids).message


def test_a_gate_is_judged_for_the_expert_beside_it():
    gates = torch.tensor([2.0, 1.0, 0.0]).softmax(0)[:2].tolist()
    assert verdict([2.0, 1.0, 0.0], gates[::-1], [1, 0])
    assert "wrong gate" in verdict([2.0, 1.0, 0.0], gates, [1, 0]).message


def test_groups_must_divide_the_experts():
    with pytest.raises(ValueError, match="equal groups"):
        parse_case("router:E=10,num_groups=4")


def test_a_biased_score_may_be_rounded_only_if_that_is_declared():
    logits, options = torch.tensor([[0.0, 0.0]]).bfloat16(), {"scoring": "sigmoid", "top_k": 1}
    lesser = torch.tensor([[0.5]]), torch.tensor([[0]])
    found = [
        bool(moeverify.verify(lesser, logits=logits, bias=torch.tensor([2, 2 + gap]), rounds_scores=rounds, **options))
        for gap, rounds in ((1e-3, True), (1e-3, False), (0.02, True))
    ]
    assert found == [True, False, False]
