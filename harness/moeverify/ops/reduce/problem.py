"""What a kernel that reduces a buffer of routes gets, what it may return, and what it may be doing wrong."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.architectures import IEEE
from moeverify.cases.draws import BELL_LEVELS, Draws
from moeverify.errors import UsageError
from moeverify.formats.operand import EVERYTHING
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, misread, narrow_token_sums
from moeverify.ops.problem import Baseline
from moeverify.ops.reduce import ReduceCase
from moeverify.ops.route_rows import RouteRowsProblem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece, rows_per_piece
from moeverify.oracle.summation import Numerics
from moeverify.product.token_sums import Addends, Adding, summed_by_token
from moeverify.routing.routes import LEAST_EXACT_GATE, draw_routes
from moeverify_references import E4M3FN, encode
from moeverify_references.formats import BF16, E8M0_BIAS, FP32, power_of_two
from moeverify_references.route_out import GROUP


class ReduceProblem(RouteRowsProblem[ReduceCase]):
    @classmethod
    def draw(cls, case: ReduceCase, draws: Draws, fp8: torch.dtype) -> Self:
        buffer = _in_mxfp8(case, draws) if case.out_mode == "fp8" else _in_bf16(case, draws)
        quantum = torch.full((1,), float(case.is_exact), dtype=torch.float64, device=draws.device)
        routes = draw_routes(case, draws)
        if not case.gated:
            routes.topk_weights.fill_(1)
        return cls(case, routes, {"route_out": buffer}, quantum * (LEAST_EXACT_GATE if case.gated else 1))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        if getattr(arguments.get("route_out"), "dtype", None) == torch.uint8:
            buffer, top_k = arguments.tensor("route_out", (None, None), torch.uint8), arguments.top_k()
            if len(buffer) % top_k or buffer.shape[1] % (GROUP + 1):
                raise UsageError(f"route_out has shape {list(buffer.shape)}, not [T * {top_k}, D + D / {GROUP}]")
            sizes = {"T": len(buffer) // top_k, "top_k": top_k, "D": buffer.shape[1] // (GROUP + 1) * GROUP}
        else:
            buffer = arguments.tensor("route_out", (None, None, None), torch.bfloat16)
            sizes = dict(zip(("T", "top_k", "D"), buffer.shape, strict=True))
        told = Arguments({**arguments.values, "out_mode": "fp8" if buffer.dtype == torch.uint8 else "bf16"})
        return cls.of_sizes(told, ReduceCase, **sizes, gated=arguments.has_gates)

    @property
    def uses_gates(self) -> bool:
        return self.case.gated

    def doubled(self) -> Self:
        return self.with_tensors(self.operand("route_out").times(self.quantum.new_full((1, 1), 2)).tensors)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        case = self.case
        roundings = numerics.extra_roundings + (case.top_k if numerics.accumulates_in_output else 0)
        adding = Adding(IEEE, case.top_k, roundings, BF16, self.quantum.expand(case.D), routes_are_sums=False)

        def addends_in(columns: slice) -> Iterator[Addends]:
            return (replace(each, estimate=self.stored_route(each.estimate)) for each in self._addends(columns))

        return summed_by_token(self.contributing, case.D, addends_in, adding)

    def stored_route(self, gated: Estimate) -> Estimate:
        return gated.maybe_rounded(BF16) if self.case.gated and not self.conventions.rounds_once else gated

    def terms_of(self, row: int) -> dict[str, Tensor]:
        routes = row * self.case.top_k + torch.arange(self.case.top_k, device=self.device)
        rows = self.operand("route_out").decode(routes) * (self.routes.gates_of(routes) if self.case.gated else 1)
        return {"slot": rows.masked_fill(~self.routes.live[row, :, None], 0)}

    def baseline(self) -> Baseline:
        rows = self.operands["route_out"].new_zeros((self.case.T, self.case.top_k, self.case.D), dtype=torch.bfloat16)
        return Baseline("the sum of a bf16 buffer", lambda: rows.sum(1))

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from narrow_token_sums(self, BF16, lambda problem, numerics: problem._addends(EVERYTHING))
        yield from misread(self, self.operand("route_out"))

    def _addends(self, columns: slice) -> Iterator[Addends]:
        buffer, live = self.operand("route_out"), self.contributing.live.flatten().nonzero().flatten()
        for routes in live.split(rows_per_piece(len(range(self.case.D)[columns]))):
            rows = buffer.decode(routes, columns) * (self.routes.gates_of(routes) if self.case.gated else 1)
            estimate = Estimate.exactly(rows)
            if self.case.gated and not self.case.is_exact:
                estimate = estimate.widened(FP32.unit_roundoff * rows.abs())
            yield Addends(routes, estimate, rows.abs(), rows.square())


def _in_bf16(case: ReduceCase, draws: Draws) -> Tensor:
    shape = (case.T, case.top_k, case.D)
    if case.is_exact:
        return draws.nonzero("routes", 7 if case.data == "exact" else 255, *shape).bfloat16()
    values = draws.bell_choice("routes", (_bell(draws) / 7).bfloat16(), *shape)
    return values * power_of_two(_exponents(case, draws, case.D)).bfloat16() if case.data == "wide" else values


def _in_mxfp8(case: ReduceCase, draws: Draws) -> Tensor:
    shape, groups = (case.T, case.top_k, case.D), case.D // GROUP
    if case.is_exact:
        most = 3 if case.data == "exact" else 15
        integers = torch.tensor([value for value in range(-most, most + 1) if value], dtype=torch.float64)
        codes = draws.choice("routes", encode(integers, E4M3FN), *shape)
    elif case.data == "wide":
        finite = torch.tensor([code for code in range(256) if code not in E4M3FN.nan_codes], dtype=torch.uint8)
        codes = draws.choice("routes", finite, *shape)
    else:
        codes = draws.bell_choice("routes", encode(_bell(draws) / 2, E4M3FN), *shape)
    exponents = draws.integers("scales", 0, 1 if case.data == "exact" else 6, case.T, case.top_k, groups)
    if case.data == "wide":
        zero = draws.one_in("zero group", 6, *exponents.shape) & (torch.arange(groups, device=draws.device) > 0)
        codes.masked_fill_(zero.repeat_interleave(GROUP, -1), 0)
        exponents = (exponents + _exponents(case, draws, groups)).masked_fill(zero, -E8M0_BIAS)
    return torch.cat((codes, (exponents + E8M0_BIAS).byte()), -1).flatten(0, 1)


def _bell(draws: Draws) -> Tensor:
    return (torch.arange(BELL_LEVELS, device=draws.device) - BELL_LEVELS // 2).double()


def _exponents(case: ReduceCase, draws: Draws, columns: int) -> Tensor:
    return draws.integers("column exponent", -80, 80, columns) + draws.integers("route", -9, 9, case.T, case.top_k, 1)


PROBLEM = ReduceProblem
