"""align and sort are held to what their contracts fix, and to nothing else."""

from pathlib import Path

import pytest
import torch

import moeverify_references as ref
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem
from moeverify.outcome import Finding

STAND_IN = Path(__file__).parents[1] / "subjects" / "stand_in"


def draw(case_id):
    return draw_problem(parse_case(case_id), torch.device("cpu"), torch.float8_e4m3fn)


def complaint(problem, arrays):
    form = problem.output_form(())
    return problem.judge(form.read(arrays), form, None, None).complaint


def answer(problem):
    routes, case = problem.routes, problem.case
    if case.op == "align":
        return list(ref.align_routes(routes.topk_ids, case.E, case.block_size_m))
    mask = problem.operands.get("expert_mask")
    return list(ref.sort_routes(routes.topk_ids, routes.topk_weights, case.E, case.block_size_m, mask))


@pytest.mark.parametrize("op", ["align:", "sort:", "sort:expert_mask=1,"])
def test_every_entry_below_the_total_is_judged_and_none_beyond(op):
    problem = draw(f"{op}T=19,routing=dropped,block_size_m=16")
    right = answer(problem)
    total = int(right[-1][0])
    assert complaint(problem, right) is None
    judged = [total] * (len(right) - 2) + [total // 16, len(right[-1])]
    for index, count in enumerate(judged):
        for at in range(len(right[index])):
            changed = [array.clone() for array in right]
            changed[index][at] += 1
            assert (complaint(problem, changed) is not None) == (at < count), (index, at)


def test_order_within_an_expert_is_free_in_align_alone():
    for op, is_free in (("align", True), ("sort", False)):
        problem = draw(f"{op}:routing=balanced")
        arrays = answer(problem)
        for array in arrays[:-2]:
            array[:2] = array[:2].flip(0)
        assert (complaint(problem, arrays) is None) == is_free


def test_padding_may_not_come_before_a_route():
    problem = draw("align:T=4,routing=balanced")
    arrays = answer(problem)
    arrays[0][:3] = arrays[0][:3].flip(0)
    assert "sorted_token_ids[0], in a block of expert 0, holds padding" in complaint(problem, arrays)


def test_a_complaint_names_the_row_the_expert_and_the_token():
    problem = draw("sort:routing=balanced")
    arrays = answer(problem)
    arrays[0][33] = 1 << 24 | 5
    assert complaint(problem, arrays).splitlines()[1] == (
        "sorted_ids[33], in a block of expert 1, holds token 5, slot 1, which goes to expert 3; "
        "it should hold token 2, slot 1, which goes to expert 1"
    )


def test_a_mask_removes_routes_and_renumbers_experts():
    problem = draw("sort:E=9,expert_mask=1")
    _, _, experts, counts = answer(problem)
    mask, used = problem.operands["expert_mask"], experts[: counts[0] // 32].unique()
    assert used.tolist() == list(range(int(mask.sum())))
    assert mask[-1] > mask[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda arrays: arrays[0], r"returned Tensor, not \(sorted_token_ids, expert_ids, num_tokens_post_padded\)"),
        (lambda arrays: arrays[:2], "returned 2 values"),
        (lambda arrays: [arrays[0][:-1], *arrays[1:]], "sorted_token_ids has shape"),
        (lambda arrays: [arrays[0].long(), *arrays[1:]], "sorted_token_ids has dtype torch.int64"),
        (lambda arrays: [*arrays[:2], 256], "num_tokens_post_padded is int, not a tensor"),
    ],
)
def test_another_form_is_a_mismatch(change, cause):
    problem = draw("align:")
    with pytest.raises(Finding, match=cause):
        complaint(problem, change(answer(problem)))


def test_an_order_that_changes_fails_only_under_declared_determinism(check):
    assert check("steps:align_in_turns", "align:").status == "passed"
    result = check("steps:align_in_turns_declared", "align:")
    assert (result.status, "declares determinism" in result.message) == ("mismatch", True)


def test_the_adapter_for_moe_sorting_is_right_or_refuses(moeverify):
    arguments = ("--kernel", "moeverify_kernels.aiter_sorting:sort", "--suite", "smoke", "-n", 1, "--out", "out")
    done = moeverify("run", *arguments, PYTHONPATH=str(STAND_IN))
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {result["case"]: result["message"] or result["status"] for result in moeverify.results()}
    (refusal,) = (outcome for outcome in outcomes.values() if outcome != "passed")
    assert "moe_sorting needs topk_ids to be contiguous" in refusal
    assert outcomes[parse_case("sort:expert_mask=1").id] == "passed"
