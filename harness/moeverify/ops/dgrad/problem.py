"""What a dgrad kernel gets, and what it may return."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from moeverify.operands.arguments import Arguments
from moeverify.ops._gradients.operands import DTYPES
from moeverify.ops._gradients.problem import GradientProblem, Terms, given_grad
from moeverify.ops.dgrad import DgradCase
from moeverify.ops.dgrad.operands import draw_operands
from moeverify.ops.grouped_mm import Groups
from moeverify.ops.problem import Baseline
from moeverify.ops.token_sums import Addends, summed_by_token
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece, in_batches, rows_per_piece, zero_pieces
from moeverify.verdict.output import OutputForm
from moeverify.verdict.summation import Numerics, Sums, summed_in_fp32, with_narrow_roundings
from moeverify_references.data_gradient import dgrad_operands
from moeverify_references.formats import round_to


class DgradProblem(GradientProblem[DgradCase]):
    token_operands = ("grad",)
    draw_operands = staticmethod(draw_operands)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        grad, tokens, top_k = given_grad(arguments)
        weight = arguments.tensor("weight", (None, grad.shape[1], None), grad.dtype)
        sizes = dict(zip("ENK", weight.shape, strict=True))
        return cls.of_operands(arguments, DgradCase, grad, weight, T=tokens, top_k=top_k, **sizes)

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        case = self.case
        rows = {"token": case.T, "slot": case.top_k} if case.input_per_route else {"token": case.T}
        return OutputForm({**rows, "k": case.K}, self.device, DTYPES[case.dtype], is_matrix=True)

    def correlated_elements(self, numerics: Numerics) -> int:
        # A rounded element of grad reaches all the rows of its token, and a cut weight a whole column.
        case = self.case
        of_token = case.K * case.top_k // case.summed_routes
        if numerics.tf32 and case.dtype == "fp32":
            return max(of_token, case.input_rows)
        return of_token if case.gated else 1

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        case = self.case
        if case.input_per_route:
            yield from zero_pieces((self.routes.live & ~self.contributing.live).flatten().nonzero().flatten(), case.K)
            yield from (Piece(addends.routes, addends.estimate) for addends in self.unrounded_routes(numerics))
        else:
            addends, finished = partial(self._addends, numerics), partial(self._added_up, numerics)
            yield from summed_by_token(self.contributing, case.K, addends, finished)

    def unrounded_routes(self, numerics: Numerics, columns: slice = slice(None)) -> Iterator[Addends]:
        """With the magnitude and the energy of their products."""
        for batch in in_batches(self._products(columns)):
            routes, parts = zip(*batch, strict=True)
            terms = Terms.joined(parts)
            y = self.accumulated(terms, numerics, terms_are_adjacent=True)
            y = with_narrow_roundings(y, terms.sums, numerics.extra_roundings, self.format)
            yield Addends(torch.cat(routes), y, (terms.sums.magnitude, terms.sums.energy))

    def stored_route(self, unrounded: Estimate) -> Estimate:
        """What a route adds to its token. The rounding of a token's only route is the output's own."""
        return unrounded.maybe_rounded(self.format) if self.case.top_k > 1 else unrounded

    def _products(self, columns: slice) -> Iterator[tuple[tuple[Tensor, Terms], int]]:
        """Some routes of one expert at a time: their flat ids and their terms."""
        grad, weight = self.operands["grad"], self.operands["weight"][..., columns]
        step = rows_per_piece(max(weight.shape[1:]))
        for *by_route, matrix in dgrad_operands(
            grad, weight, self.contributing.topk_ids, self.routes.topk_weights, self.case.grad_per_route
        ):
            for routes, gates, rows in zip(*(tensor.split(step) for tensor in by_route), strict=True):
                yield (routes, self._terms(gates, rows, matrix)), len(routes) * matrix.shape[1]

    def _terms(self, gates: Tensor, grad: Tensor, weight: Tensor) -> Terms:
        fmt, ungated = self.format, Sums.of_product(grad, weight, self.quantum)
        # What multiplies a gated element that underflows, and a gate that does.
        partners = weight.abs().sum(0) + ungated.magnitude
        return Terms(
            replace(ungated.times(gates), quantum=self.gated_quantum.expand(len(gates), 1)),
            self._gating_error(gates, grad, weight, ungated.value),
            partners * fmt.least_normal * fmt.unit_roundoff,
        )

    def _gating_error(self, gates: Tensor, grad: Tensor, weight: Tensor, ungated: Tensor) -> Tensor:
        """The largest of any permitted way to gate. A row has one gate, so its roundings need not average out."""
        if self.case.is_exact or not self.case.gated:
            return torch.zeros_like(ungated)
        rounded = round_to(gates, self.format)
        results = [rounded * ungated, *(round_to(factor * grad, self.format) @ weight for factor in (gates, rounded))]
        return (torch.stack(results) - gates * ungated).abs().amax(0)

    def _addends(self, numerics: Numerics, columns: slice) -> Iterator[Addends]:
        for unrounded in self.unrounded_routes(numerics, columns):
            y = self.stored_route(unrounded.estimate)
            yield Addends(unrounded.routes, y, (y.largest, *unrounded.figures))

    def _added_up(self, numerics: Numerics, total: Estimate, figures: Sequence[Tensor], columns: slice) -> Estimate:
        case, (route_magnitude, magnitude, energy) = self.case, figures
        if case.top_k == 1:
            return total
        # One accumulator may take all of a token's products, so each also meets those of the other routes.
        others = total.value.new_full((1, 1), (case.top_k - 1) * case.N + case.top_k)
        products = Sums(total.value, magnitude, energy + route_magnitude**2, others, self.gated_quantum)
        adding = summed_in_fp32(products, numerics.accumulator, terms_are_adjacent=True)
        routes = replace(products, magnitude=route_magnitude)
        roundings = case.top_k * numerics.accumulates_in_output
        total = total.widened(adding.radius, adding.drift, adding.noise)
        return with_narrow_roundings(total, routes, roundings, self.format)

    def baseline(self) -> Baseline:
        case, groups = self.case, Groups.of(self.routes)
        grad, weight = (self.operands[name].bfloat16() for name in case.operands)
        tokens = groups.routes // case.top_k
        grad_rows = groups.routes if case.grad_per_route else tokens
        input_rows = groups.routes if case.input_per_route else tokens
        gates = groups.gates(self.routes)

        def run() -> Tensor:
            products = groups.multiply(grad[grad_rows] * gates, weight)
            return grad.new_zeros((case.input_rows, case.K)).index_add_(0, input_rows, products)

        return Baseline("gather, gate, bf16 _grouped_mm and index_add_", run)


PROBLEM = DgradProblem
