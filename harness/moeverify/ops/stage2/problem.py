"""What a stage 2 kernel gets, what it may return, and what it may be doing wrong."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.architectures import IEEE
from moeverify.cases.draws import Draws
from moeverify.formats.quantizer import ROUTE_OUT_RULE, Quantizer
from moeverify.memory import Poison, as_bits
from moeverify.ops._forward.faults import narrow_before_gating
from moeverify.ops._stages.draws import StageDraws
from moeverify.ops._stages.problem import StageProblem
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, narrow_token_sums, varied, with_fields, with_operands
from moeverify.ops.stage2 import Stage2Case
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import Array, Output, OutputForm
from moeverify.oracle.requantized import maybe_requantized
from moeverify.oracle.summation import Numerics, Sums, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS, Narrowing
from moeverify.product.token_sums import Addends, Adding, summed_by_token
from moeverify.routing.routes import LEAST_EXACT_GATE, Routes, draw_routes
from moeverify_references import E4M3FN
from moeverify_references.route_out import GROUP, split_route_out

_WIDE_GATE_FACTORS = (1.0, 1.0, 2.0**-8, 2.0**-18, 2.0**6)
ROUTE_OUT = Quantizer(E4M3FN, GROUP, ROUTE_OUT_RULE)


class RouteOutForm(OutputForm):
    """One uint8 row for each route, which holds its codes and then its scales."""

    def read(self, returned: object) -> Output:
        *outer, width = self.axes.values()
        buffer = Array("route-out", (*outer, width + width // GROUP), (torch.uint8,))
        codes, scales = split_route_out(self.tensor(buffer, returned))
        return Output(codes.view(torch.float8_e4m3fn), scales, self.scaled_by)


class Stage2Problem(StageProblem[Stage2Case]):
    @classmethod
    def draw(cls, case: Stage2Case, draws: Draws, fp8: torch.dtype) -> Self:
        routes = draw_routes(case, draws)
        operands, quantum = StageDraws(case, routes, draws, fp8).operands(
            sparse_terms=4 if case.top_k <= 4 else 2 if case.top_k <= 8 else 1,
            exact_exponent=-3,
            token_exponents=(0, 0, 20, -20, 60, -60),
            output_exponents=(0, 20, -20),
        )
        if case.data == "wide":
            routes.topk_weights.mul_(draws.choice("gate factor", _WIDE_GATE_FACTORS, case.T)[:, None])
        if case.data == "cancel":
            _make_slots_cancel(routes, operands)
        if case.extra == "nan_under_zero_gate" and case.doweight:
            operands["a"] = Poison.NAN.over(operands["a"], (routes.topk_weights == 0)[..., None])
        return cls(case, routes, operands, quantum)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        formats = arguments.formats("a", "w")
        tokens, top_k, depth = arguments.shape("a", formats["a_format"], 3)
        experts, outputs, _ = arguments.shape("w", formats["w_format"], 3)
        return cls.of_sizes(arguments, Stage2Case, T=tokens, E=experts, top_k=top_k, D=outputs, I=depth, **formats)

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        if self.result.format != "route_out":
            return super().logical_form(parameters)
        fp8 = torch.float8_e4m3fn  # On every architecture.
        return RouteOutForm(self.result.axes, self.device, None, fp8, scaled_by=ROUTE_OUT, is_matrix=True)

    def additions_to_output(self, numerics: Numerics, terms: int) -> int:
        return self.case.top_k if numerics.accumulates_in_output or self.case.out_mode == "atomic" else 0

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        case = self.case
        if not case.reduce:
            batches = self.route_products(self.routes)
            return (Piece(routes, self.unrounded_route(routes, raw, sums, numerics)) for routes, raw, sums in batches)
        # The first atomic addition is to zero, and the last is the output's own rounding.
        atomics = max(0, case.top_k - 2) if case.out_mode == "atomic" else 0
        quantum = self.quantum * (LEAST_EXACT_GATE if case.doweight else 1)
        adding = Adding(
            IEEE,
            additions=case.top_k,
            roundings=case.top_k if numerics.accumulates_in_output else atomics,
            fmt=self.fmt,
            quantum=quantum if case.is_exact else torch.zeros_like(quantum),
        )
        return summed_by_token(self.contributing, case.D, partial(self._addends, numerics), adding)

    def unrounded_route(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        y = self.accumulated(routes, products, finished, numerics)
        return with_narrow_roundings(y, finished, numerics.extra_roundings, self.fmt)

    def route(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        """What each route adds to its token, unless it is stored in MXFP8."""
        y = self.unrounded_route(routes, products, finished, numerics)
        # An atomic adds only what the output's dtype holds.
        return y if self.conventions.rounds_once and self.case.out_mode == "bf16" else y.maybe_rounded(self.fmt)

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from super().faults(scene)
        case = self.case
        if case.inter_dim_pad:
            words = f"the last {case.inter_dim_pad} columns, which are padding, are summed too"
            yield Hypothesis(Cause.PADDING_SUMMED, words, with_fields(self, inter_dim_pad=0))
        if case.top_k > 1:
            first = {name: rows[:, :1].expand(rows.shape) for name, rows in self.operand("a").by_row.items()}
            yield Hypothesis(Cause.WRONG_ROWS, "every route reads its token's first row", with_operands(self, **first))
        yield from narrow_before_gating(self)
        for narrowing in NARROWINGS if case.reduce else ():
            yield Hypothesis(narrowing.cause, f"each gated route is {narrowing.words}", _narrow_routes(self, narrowing))
        if case.reduce and case.out_mode == "bf16":
            yield from narrow_token_sums(self, self.fmt, _unrounded_routes)

    def _addends(self, numerics: Numerics, columns: slice) -> Iterator[Addends]:
        for routes, products, sums in self.route_products(self.contributing, columns):
            y = self.route(routes, products, sums, numerics)
            y = maybe_requantized(y, ROUTE_OUT) if self.case.out_mode == "fp8" else y
            # Each route is finished before it is added, so its products decide only whether the sum is exact.
            yield Addends(routes, y, sums.magnitude, energy=torch.zeros_like(sums.energy))


def _make_slots_cancel(routes: Routes, operands: dict[str, Tensor]) -> None:
    """All of a token's routes compute the same row, and each odd slot undoes most of the one before it."""
    for name, operand in operands.items():
        bits = as_bits(operand)
        bits[:] = (bits[:, :1] if name in ("a", "a_scale") else bits[:1]).clone()
    paired = routes.topk_weights.shape[1] // 2 * 2
    undone = routes.topk_weights[:, 0:paired:2] * -0.9375
    odd = routes.topk_weights[:, 1:paired:2]
    odd[:] = torch.where(undone != 0, undone, odd)


def _narrow_routes(problem: Stage2Problem, narrowing: Narrowing) -> Stage2Problem:
    def route(self: Stage2Problem, routes: Tensor, products: Sums, sums: Sums, numerics: Numerics) -> Estimate:
        return narrowing.of(self.accumulated(routes, products, sums, numerics))

    return varied(problem, route=route)


def _unrounded_routes(problem: Stage2Problem, numerics: Numerics) -> Iterator[Addends]:
    for routes, products, sums in problem.route_products(problem.contributing):
        yield Addends(routes, problem.accumulated(routes, products, sums, numerics), sums.magnitude, sums.energy)


PROBLEM = Stage2Problem
