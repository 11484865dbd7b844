"""What a stage 2 kernel in particular may be doing wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.operands.poison import as_bits
from moeverify.ops._a8w4.hypotheses import stage_hypotheses
from moeverify.ops.hypothesis import Hypothesis, Scene, varied, with_fields, with_operands
from moeverify.ops.narrowing import (
    DECLARE_ACCUMULATION,
    MOST_TERMS_IN_ANY_ORDER,
    NARROWINGS,
    Narrowing,
    between,
    in_any_order,
    in_order,
)
from moeverify.ops.stage2.problem import Stage2Problem
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece, zero_pieces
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
    if case.out_mode == "bf16" and case.top_k > 2:
        orders = ["order of slot", "order of expert", *["any order"] * (case.top_k <= MOST_TERMS_IN_ANY_ORDER)]
        for order in orders:
            words = f"a token's routes are added in bf16, in {order}. {DECLARE_ACCUMULATION}"
            yield Hypothesis(Cause.NARROW_ACCUMULATION, words, varied(problem, expected=_added_in_bf16(order)))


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


def _added_in_bf16(order: str) -> Callable[[Stage2Problem, Numerics], Iterator[Piece]]:
    def expected(problem: Stage2Problem, numerics: Numerics) -> Iterator[Piece]:
        case, ids = problem.case, problem.routes.contributing_ids(problem.case.doweight)
        served = replace(problem.routes, topk_ids=ids).live.any(1)
        tokens, everything = served.nonzero().flatten(), slice(None)
        yield from zero_pieces((~served).nonzero().flatten(), case.D)
        place = ids.argsort(dim=1, stable=True).argsort(dim=1).flatten() if order == "order of expert" else None
        ends = ids.new_zeros((2, case.top_k, len(tokens), case.D), dtype=torch.float64)
        for routes, products in problem.route_products(ids, everything, case.inter_dim_pad):
            sums = problem.with_true_quantum(problem.finished(routes, products, everything))
            y = problem.accumulated(routes, products, sums, numerics)
            slots = routes % case.top_k if place is None else place[routes]
            ends[:, slots, torch.searchsorted(tokens, routes // case.top_k)] = torch.stack((y.low, y.high))
        if len(tokens):
            terms = [between(*ends[:, slot]) for slot in range(case.top_k)]
            yield Piece(tokens, (in_any_order if order == "any order" else in_order)(terms, BF16))

    return expected
