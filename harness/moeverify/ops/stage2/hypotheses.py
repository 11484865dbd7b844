"""What a stage 2 kernel in particular may be doing wrong."""

from collections.abc import Iterator

from torch import Tensor

from moeverify.causes import Cause
from moeverify.operands.poison import as_bits
from moeverify.ops._a8w4.hypotheses import stage_hypotheses
from moeverify.ops.hypothesis import Hypothesis, Scene, varied, with_fields, with_operands
from moeverify.ops.narrowing import NARROWINGS, Narrowing
from moeverify.ops.stage2.problem import Stage2Problem
from moeverify.ops.token_sums import Addends, narrow_token_sums
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.summation import Numerics, Sums
from moeverify_references.formats import BF16, FP32


def hypotheses(scene: Scene[Stage2Problem]) -> Iterator[Hypothesis]:
    problem, case = scene.problem, scene.problem.case
    yield from stage_hypotheses(problem, case.I - case.inter_dim_pad)
    if case.inter_dim_pad:
        words = f"the last {case.inter_dim_pad} columns, which are padding, are summed too"
        yield Hypothesis(Cause.PADDING_SUMMED, words, with_fields(problem, inter_dim_pad=0))
    if case.top_k > 1:
        first = {name: _of_first_slot(problem.operands[name]) for name in problem.token_operands}
        yield Hypothesis(Cause.WRONG_ROWS, "every route reads its token's first row", with_operands(problem, **first))
    for narrowing in NARROWINGS if case.doweight else ():
        words = f"each route is {narrowing.words} before its gate is applied"
        yield Hypothesis(narrowing.cause, words, _narrow_before_gating(problem, narrowing))
    if not case.reduce:
        return
    for narrowing in NARROWINGS:
        yield Hypothesis(narrowing.cause, f"each gated route is {narrowing.words}", _narrow_routes(problem, narrowing))
    if case.out_mode == "bf16":
        yield from narrow_token_sums(problem, case.D, BF16, _unrounded_routes)


def _of_first_slot(rows: Tensor) -> Tensor:
    return as_bits(rows)[:, :1].expand(rows.shape).view(rows.dtype)


def _narrow_routes(problem: Stage2Problem, narrowing: Narrowing) -> Stage2Problem:
    def route(self: Stage2Problem, routes: Tensor, products: Sums, sums: Sums, numerics: Numerics) -> Estimate:
        return narrowing.of(self.accumulated(routes, products, sums, numerics))

    return varied(problem, route=route)


def _narrow_before_gating(problem: Stage2Problem, narrowing: Narrowing) -> Stage2Problem:
    def route(self: Stage2Problem, routes: Tensor, products: Sums, sums: Sums, numerics: Numerics) -> Estimate:
        gates = self.routes.topk_weights.flatten()[routes, None].double()
        ungated = self.accumulated(routes, products, sums, numerics) * Estimate.exactly(1 / gates)
        slack = 0 if self.case.is_exact else FP32.unit_roundoff
        y = narrowing.of(ungated.widened(slack * ungated.largest)) * Estimate.exactly(gates)
        return y.widened(slack * y.largest)

    return varied(problem, unrounded_route=route)


def _unrounded_routes(problem: Stage2Problem, numerics: Numerics) -> Iterator[Addends]:
    ids, everything = problem.contributing.topk_ids, slice(None)
    for routes, products in problem.route_products(ids, everything, problem.case.inter_dim_pad):
        sums = problem.with_true_quantum(problem.finished(routes, products, everything))
        yield Addends(routes, problem.accumulated(routes, products, sums, numerics))
