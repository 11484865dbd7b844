"""What a kernel for the gates' gradient gets, what it may return, and what it may be doing wrong."""

from collections.abc import Collection, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.conventions import with_advice
from moeverify.formats.operand import FLOAT_DTYPES, float_format_of
from moeverify.ops.arguments import Arguments
from moeverify.ops.gate_grad import GateGradCase
from moeverify.ops.hypothesis import Hypothesis, Scene, tails, varied, with_operands, without_tail
from moeverify.ops.problem import Baseline
from moeverify.ops.route_rows import RouteRowsProblem
from moeverify.oracle.expectation import Piece, rows_per_piece, zero_pieces
from moeverify.oracle.output import OutputForm, ScalarsForm
from moeverify.oracle.summation import Numerics, Sums, declared_roundings, summed_in_fp32, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS
from moeverify.routing.routes import draw_routes
from moeverify_references.formats import FORMAT_OF_DTYPE


class GateGradProblem(RouteRowsProblem[GateGradCase]):
    @classmethod
    def draw(cls, case: GateGradCase, draws: Draws, fp8: torch.dtype) -> Self:
        operands, dtype = {}, FLOAT_DTYPES[case.dtype]
        for slot in case.slots[:2]:
            if case.is_exact:
                values = draws.nonzero(slot.name, 3 if case.data == "exact" else 31, *slot.shape).to(dtype).div_(4)
            else:
                values = draws.bell(slot.name, *slot.shape, dtype=dtype)
            operands[slot.name] = values.abs_() if case.data == "positive" else values
        quantum = torch.full((1,), case.is_exact / 16, dtype=torch.float64, device=draws.device)
        return cls(case, draw_routes(case, draws), operands, quantum)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        rows = arguments.tensor("route_out", (None, None, None), *FLOAT_DTYPES.values())
        sizes = dict(zip(("T", "top_k", "D"), rows.shape, strict=True))
        return cls.of_sizes(arguments, GateGradCase, **sizes, dtype=float_format_of(rows.dtype))

    @property
    def uses_gates(self) -> bool:
        return False

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        return ScalarsForm(self.result.axes, self.device, self.result_dtype)

    def doubled(self) -> Self:
        return self.with_tensors({"grad": 2 * self.operands["grad"]})

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        is_live, fmt = self.routes.live.flatten(), FORMAT_OF_DTYPE[FLOAT_DTYPES[self.case.dtype]]
        yield from zero_pieces((~is_live).nonzero().flatten(), 1)
        for routes in is_live.nonzero().flatten().split(rows_per_piece(self.case.D)) if is_live.any() else ():
            sums = Sums.of_rows(self.terms(routes), self.quantum)
            estimate = summed_in_fp32(sums, numerics.accumulator, terms_are_adjacent=True)
            yield Piece(routes, with_narrow_roundings(estimate, sums, declared_roundings(sums, numerics), fmt))

    def terms(self, routes: Tensor) -> Tensor:
        return self.operand("grad").decode(routes // self.case.top_k) * self.operand("route_out").decode(routes)

    def baseline(self) -> Baseline:
        grad, rows = self.operands["grad"], self.operands["route_out"]
        return Baseline("a batched matmul in the operands' dtype", lambda: rows @ grad[..., None])

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        rows = self.operand("route_out")
        for kept, how in tails(self.case.D).items():
            words = f"only the first {kept} of {self.case.D} terms are summed, {how}"
            yield without_tail(kept, words, self.with_tensors(rows.cut(kept).tensors))
        first = with_operands(self, route_out=rows.values[:, :1].expand(rows.values.shape))
        yield Hypothesis(Cause.WRONG_ROWS, "every route reads its token's first row", first)
        for narrowing in NARROWINGS:
            narrow = varied(self, terms=lambda _, routes, narrow=narrowing: narrow(GateGradProblem.terms(self, routes)))
            words = f"each product is {narrowing.words}"
            is_own = narrowing.fmt.name == self.case.dtype and narrowing.cause is Cause.NARROW_INTERMEDIATE
            yield Hypothesis(narrowing.cause, with_advice(words, extra_roundings=1) if is_own else words, narrow)


PROBLEM = GateGradProblem
