"""What a dgrad kernel gets, what it may return, and what it may be doing wrong. It sums over N and a token's routes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partialmethod
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.conventions import with_advice
from moeverify.errors import UsageError
from moeverify.formats.operand import EVERYTHING, FloatOperand
from moeverify.ops._gradients.problem import GatedSums, GradientProblem
from moeverify.ops.arguments import Arguments
from moeverify.ops.dgrad import DgradCase
from moeverify.ops.hypothesis import (
    Hypothesis,
    Scene,
    narrow_token_sums,
    varied,
    with_fields,
    with_gates,
    with_operands,
)
from moeverify.ops.problem import Baseline
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece, zero_pieces
from moeverify.oracle.statistics import Sampling
from moeverify.oracle.summation import Numerics, Sums, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.experts import Groups, expert_products, in_bf16, row_index
from moeverify.product.narrowing import NARROWINGS, Narrowing
from moeverify.product.token_sums import Addends, Adding, summed_by_token
from moeverify.routing.routes import Routes
from moeverify_references.formats import FP32, power_of_two, round_to


class DgradProblem(GradientProblem[DgradCase]):
    @staticmethod
    def most_terms(case: DgradCase, routes: Routes) -> int:
        return case.summed_routes * case.N

    @staticmethod
    def spread_over_binades(case: DgradCase, draws: Draws, grad: Tensor, weight: Tensor, reach: int) -> None:
        # The factor of each n cancels in the product, so that no term drowns the others.
        terms = draws.integers("term exponent", -reach, reach, case.N)
        grad *= power_of_two(draws.integers("token exponent", -reach, reach, case.T)[:, None, None] + terms).float()
        weight *= power_of_two(draws.integers("weight exponent", -reach, reach // 2, case.K) - terms[:, None]).float()
        weight[..., 1:][..., draws.one_in("zero column", 8, case.K - 1)] = 0

    @staticmethod
    def pair_up(routes: Routes, grad: Tensor, weight: Tensor) -> None:
        """Each odd term undoes seven eighths of the one before it."""
        paired, cancelling = grad.shape[-1] // 2 * 2, ~routes.anchors
        weight[:, 1:paired:2] = weight[:, 0:paired:2]
        grad[cancelling, :, 1:paired:2] = grad[cancelling, :, 0:paired:2] * -0.875

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        of_grad, of_weight = cls.given_formats(arguments, "weight")
        experts, outputs, inputs = arguments.shape("weight", of_weight, 3)
        if outputs != (wanted := arguments.shape("grad", of_grad, 2)[1]):
            raise UsageError(f"weight has shape {[experts, outputs, inputs]}, not [any, {wanted}, any]")
        return cls.of_sizes(arguments, DgradCase, E=experts, K=inputs)

    def sampling(self, numerics: Numerics) -> Sampling:
        # A rounded element of grad reaches all the rows of its token, and a cut weight a whole column.
        case = self.case
        of_token = case.K * case.top_k // case.summed_routes
        if self.decoded_operands or (numerics.tf32 and "fp32" in case.formats):
            return Sampling(max(of_token, case.input_rows))
        return Sampling(of_token if case.gated else 1)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        case = self.case
        if case.input_per_route:
            yield from zero_pieces((self.routes.live & ~self.contributing.live).flatten().nonzero().flatten(), case.K)
            yield from (Piece(addends.routes, addends.estimate) for addends in self.unrounded_routes(numerics))
            return

        def addends_in(columns: slice) -> Iterator[Addends]:
            for addends in self.unrounded_routes(numerics, columns):
                yield replace(addends, estimate=self.stored_route(addends.estimate))

        adding = Adding(
            numerics.accumulator,
            # One accumulator may take all of a token's products, so each also meets those of the other routes.
            additions=(case.top_k - 1) * case.N + case.top_k,
            roundings=case.top_k if numerics.accumulates_in_output else 0,
            fmt=self.fmt,
            quantum=self.gated_quantum.expand(case.K),
        )
        yield from summed_by_token(self.contributing, case.K, addends_in, adding if case.top_k > 1 else None)

    def unrounded_routes(self, numerics: Numerics, columns: slice = EVERYTHING) -> Iterator[Addends]:
        grad, weight = self.inputs
        for routes, sums in expert_products(grad, weight, self.contributing, self._multiply, columns):
            y = self.accumulated(sums, numerics, terms_are_adjacent=True)
            y = with_narrow_roundings(y, sums, numerics.extra_roundings, self.fmt)
            yield Addends(routes, y, sums.magnitude, sums.energy)

    def stored_route(self, unrounded: Estimate) -> Estimate:
        """What a route adds to its token. The rounding of a token's only route is the output's own."""
        return (
            unrounded.maybe_rounded(self.fmt) if self.case.top_k > 1 and not self.conventions.rounds_once else unrounded
        )

    def baseline(self) -> Baseline:
        case, groups, (grad, weight) = self.case, Groups.of(self.routes), map(in_bf16, self.inputs)
        grad_rows, input_rows = (row_index(slot, groups.routes, case.top_k) for slot in (case.slots[0], self.result))
        gates = groups.gates(self.routes)

        def run() -> Tensor:
            products = groups.multiply(grad[grad_rows] * gates, weight)
            return grad.new_zeros((case.input_rows, case.K)).index_add_(0, input_rows, products)

        return Baseline("gather, gate, bf16 _grouped_mm and index_add_", run)

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from super().faults(scene)
        case, weight = self.case, self.operand("weight")
        if case.N == case.K and isinstance(weight, FloatOperand):
            transposed = with_operands(self, weight=weight.values.mT)
            yield Hypothesis(Cause.WRONG_ROWS, "the weights are read as [K, N], as in the forward product", transposed)
        ungated = with_fields(self, gated=False, grad_per_route=True)
        ungated = with_gates(ungated, torch.ones_like(self.routes.topk_weights))
        for words, gated in self.truncated_gatings("grad"):
            yield Hypothesis(Cause.TRUNCATION, words, with_operands(ungated, grad=gated))
        for narrowing in NARROWINGS if case.gated else ():
            words = f"each route is {narrowing.words} before its gate is applied"
            is_news = narrowing.is_rounding_to(self.fmt) and not scene.numerics.extra_roundings
            narrowed = varied(self, unrounded_routes=partialmethod(_narrowed_before_gating, narrowing))
            yield Hypothesis(narrowing.cause, with_advice(words, extra_roundings=1) if is_news else words, narrowed)
        if not case.input_per_route:
            for narrowing in NARROWINGS:
                narrowed = varied(self, stored_route=staticmethod(narrowing.of))
                yield Hypothesis(narrowing.cause, f"each gated route is {narrowing.words}", narrowed)
            yield from narrow_token_sums(self, self.fmt, DgradProblem.unrounded_routes)

    def _multiply(self, routes: Tensor, grad: Tensor, weight: Tensor) -> GatedSums:
        fmt, gates, ungated = self.fmt, self.routes.gates_of(routes), Sums.of_product(grad, weight, self.quantum)
        # What multiplies a gated element that underflows, and a gate that does.
        partners = weight.abs().sum(-2, keepdim=True) + ungated.magnitude
        return GatedSums(
            **vars(replace(ungated.times(gates), quantum=self.gated_quantum.expand(gates.shape))),
            gate_error=self._gating_error(gates, grad, weight, ungated.value),
            underflow=partners * fmt.least_normal * fmt.unit_roundoff,
        )

    def _gating_error(self, gates: Tensor, grad: Tensor, weight: Tensor, ungated: Tensor) -> Tensor:
        """The largest of any permitted way to gate. A row has one gate, so its roundings need not average out."""
        if self.case.is_exact or not self.case.gated:
            return torch.zeros_like(ungated)
        rounded = round_to(gates, self.fmt)
        results = [rounded * ungated, *(round_to(factor * grad, self.fmt) @ weight for factor in (gates, rounded))]
        return (torch.stack(results) - gates * ungated).abs().amax(0)


def _narrowed_before_gating(
    problem: DgradProblem, narrowing: Narrowing, numerics: Numerics, columns: slice = EVERYTHING
) -> Iterator[Addends]:
    ungated = with_gates(with_fields(problem, gated=False), (problem.routes.topk_weights != 0).float())
    for addends in DgradProblem.unrounded_routes(ungated, replace(numerics, extra_roundings=0), columns):
        gates = problem.routes.gates_of(addends.routes)
        y = narrowing.of(addends.estimate) * Estimate.exactly(gates)
        y = y if problem.case.is_exact else y.widened(FP32.unit_roundoff * y.largest)
        yield Addends(addends.routes, y, addends.magnitude * gates.abs(), addends.energy * gates**2)


PROBLEM = DgradProblem
