"""What a dgrad kernel in particular may be doing wrong."""

from collections.abc import Iterator

import torch

from moeverify.causes import Cause
from moeverify.ops._gradients.hypotheses import MOST_GATHERED_ELEMENTS, gradient_hypotheses, truncated_gatings
from moeverify.ops.dgrad.problem import DgradProblem
from moeverify.ops.hypothesis import Hypothesis, Scene, varied, with_fields, with_gates, with_operands
from moeverify.ops.narrowing import NARROWINGS
from moeverify.ops.token_sums import narrow_token_sums


def hypotheses(scene: Scene[DgradProblem]) -> Iterator[Hypothesis]:
    problem, case = scene.problem, scene.problem.case
    yield from gradient_hypotheses(problem)
    if case.N == case.K:
        transposed = with_operands(problem, weight=problem.operands["weight"].mT)
        yield Hypothesis(Cause.WRONG_ROWS, "the weights are read as [K, N], as in the forward product", transposed)
    if case.gated and not case.is_exact and case.routes * case.N <= MOST_GATHERED_ELEMENTS:
        yield from _truncated_gating(problem)
    if not case.input_per_route:
        for narrowing in NARROWINGS:
            narrowed = varied(problem, stored_route=staticmethod(narrowing.of))
            yield Hypothesis(narrowing.cause, f"each gated route is {narrowing.words}", narrowed)
        yield from narrow_token_sums(problem, case.K, problem.format, DgradProblem.unrounded_routes)


def _truncated_gating(problem: DgradProblem) -> Iterator[Hypothesis]:
    gates = problem.routes.topk_weights
    rows = problem.rows_of("grad", torch.arange(problem.case.routes, device=problem.device))
    ungated = with_fields(with_gates(problem, torch.ones_like(gates)), gated=False, grad_per_route=True)
    for words, gated in truncated_gatings("grad", rows, gates, problem.format):
        yield Hypothesis(Cause.TRUNCATION, words, with_operands(ungated, grad=gated))
