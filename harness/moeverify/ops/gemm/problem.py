"""What a gemm kernel gets, and what it may return. The rows of dropped routes are not judged."""

from collections.abc import Iterator
from typing import Any, Self

import torch

from moeverify.cases.draws import Draws
from moeverify.errors import UsageError
from moeverify.memory import as_bits
from moeverify.ops._forward.faults import narrow_before_gating
from moeverify.ops._forward.problem import ForwardProblem
from moeverify.ops.arguments import Arguments
from moeverify.ops.gemm import GemmCase
from moeverify.ops.hypothesis import Hypothesis, Scene, with_operands
from moeverify.oracle.expectation import Piece
from moeverify.oracle.summation import Numerics, declared_roundings, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.draws import Factors
from moeverify.routing.routes import draw_routes


class GemmProblem(ForwardProblem[GemmCase]):
    @classmethod
    def draw(cls, case: GemmCase, draws: Draws, fp8: torch.dtype) -> Self:
        return cls(case, draw_routes(case, draws), *Factors(case.data, draws, fp8).operands(case.slots[:-1]))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        formats, top_k = arguments.formats("a", "w"), arguments.top_k()
        rows, depth = arguments.shape("a", formats["a_format"], 2)
        experts, outputs, _ = arguments.shape("w", formats["w_format"], 3)
        if arguments.get("input_per_route") and rows % top_k:
            raise UsageError(f"a has {rows} rows, which is no multiple of top_k = {top_k}")
        tokens = rows // top_k if arguments.get("input_per_route") else rows
        return cls.of_sizes(arguments, GemmCase, T=tokens, E=experts, top_k=top_k, N=outputs, K=depth, **formats)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        for routes, products, sums in self.route_products(self.routes):
            y = self.accumulated(routes, products, sums, numerics)
            yield Piece(routes, with_narrow_roundings(y, sums, declared_roundings(sums, numerics), self.fmt))

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from super().faults(scene)
        yield from narrow_before_gating(self)
        case, a, w = self.case, self.operand("a"), self.operand("w")
        if case.input_per_route:
            token = torch.arange(case.routes, device=self.device) // case.top_k
            by_token = with_operands(
                self, **{name: as_bits(rows)[token].view(rows.dtype) for name, rows in a.by_row.items()}
            )
            yield Hypothesis(
                Cause.WRONG_ROWS, "a route's id is divided by top_k, as if a had a row per token", by_token
            )
        if case.N == case.K and w.format.packing == 1:
            yield Hypothesis(Cause.WRONG_ROWS, "the weights are read as [K, N]", with_operands(self, w=w.values.mT))


PROBLEM = GemmProblem
