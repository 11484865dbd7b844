"""What a kernel that reduces a buffer of routes may be doing wrong."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.ops.hypothesis import Hypothesis, Scene, varied, with_operands
from moeverify.ops.narrowing import DECLARE_ACCUMULATION, in_order
from moeverify.ops.reduce.problem import ReduceProblem
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.summation import Numerics
from moeverify_references.formats import BF16
from moeverify_references.route_out import split_route_out


def hypotheses(scene: Scene[ReduceProblem]) -> Iterator[Hypothesis]:
    problem = scene.problem
    if problem.case.top_k > 2:
        words = f"a token's routes are added in bf16, in order of slot. {DECLARE_ACCUMULATION}"
        yield Hypothesis(Cause.NARROW_ACCUMULATION, words, varied(problem, summed=_added_in_bf16))
    if problem.case.out_mode == "fp8":
        codes, scales = split_route_out(problem.operands["route_out"])
        group = torch.arange(scales.shape[1], device=problem.device)
        misreadings = {"one scale is read for each 32 elements": group // 4, "every fourth scale is used": group & -4}
        for words, index in misreadings.items():
            misread = with_operands(problem, route_out=torch.cat((codes, scales[:, index]), 1))
            yield Hypothesis(Cause.WRONG_SCALES, f"{words}, though each 8 have their own", misread)


def _added_in_bf16(problem: ReduceProblem, rows: Tensor, numerics: Numerics) -> Estimate:
    return in_order([Estimate.exactly(slot) for slot in rows.unbind(1)], BF16)
