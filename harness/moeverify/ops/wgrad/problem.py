"""What a wgrad kernel gets, and what it may return."""

from collections.abc import Collection, Iterator, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.operands.arguments import Arguments
from moeverify.operands.routes import Routes
from moeverify.ops._gradients import names_gates
from moeverify.ops._gradients.operands import DTYPES
from moeverify.ops._gradients.problem import GradientProblem, Terms, given_grad
from moeverify.ops.grouped_mm import Groups
from moeverify.ops.problem import Baseline
from moeverify.ops.wgrad import WgradCase
from moeverify.ops.wgrad.attribution import misweighted
from moeverify.ops.wgrad.operands import draw_operands
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece, in_batches, rows_per_piece, zero_pieces
from moeverify.verdict.output import Output, OutputForm
from moeverify.verdict.summation import Numerics, Sums, declared_roundings, with_narrow_roundings
from moeverify_references.formats import round_to
from moeverify_references.weight_gradient import wgrad_operands


class WgradProblem(GradientProblem[WgradCase]):
    token_operands = ("grad", "input")
    draw_operands = staticmethod(draw_operands)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        grad, tokens, top_k = given_grad(arguments)
        rows = tokens * top_k if arguments.get("input_per_route") else tokens
        input = arguments.tensor("input", (rows, None), grad.dtype)
        sizes = {"N": grad.shape[1], "K": input.shape[1]}
        shape = arguments.get("weight_shape")
        if shape is not None and not (isinstance(shape, Sequence) and all(isinstance(n, Integral) for n in shape)):
            raise UsageError(f"weight_shape must be three whole numbers, not {shape!r}")
        if shape is not None and tuple(shape)[1:] != tuple(sizes.values()):
            raise UsageError(f"weight_shape is {tuple(shape)}, but grad and input give (E, {sizes['N']}, {sizes['K']})")
        experts = arguments.count("num_experts") if shape is None else int(shape[0])
        return cls.of_operands(arguments, WgradCase, grad, input, T=tokens, E=experts, top_k=top_k, **sizes)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "weight_shape": (self.case.E, self.case.N, self.case.K)}

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        axes = {"expert": self.case.E, "n": self.case.N, "k": self.case.K}
        return OutputForm(axes, self.device, DTYPES[self.case.dtype])

    def presented_to(self, parameters: Collection[str]) -> Self:
        """A kernel that names no gates gets each route as a token of its own, with the gate already applied."""
        case = self.case
        if not case.gated or names_gates(parameters):
            return self
        gates = self.routes.topk_weights.reshape(-1, 1)
        routes = torch.arange(case.routes, device=self.device)
        grad, input = (self.rows_of(name, routes) for name in self.token_operands)
        gated = (grad.float() * gates).to(grad.dtype)
        return type(self)(
            quantum=self.quantum,
            case=case.but(T=case.routes, top_k=1, gated=False, grad_per_route=False, input_per_route=False),
            routes=Routes(self.routes.topk_ids.reshape(-1, 1), torch.ones_like(gates), case.E),
            operands={"grad": gated.masked_fill(gates == 0, 0), "input": input.nan_to_num()},
        )

    def misweighted_routes(self, output: Output, unit: int) -> Tensor | None:
        routes = (self.routes.topk_ids.flatten() == unit).nonzero().flatten()
        grad, input = (self.rows_of(name, routes).double() for name in self.token_operands)
        found = misweighted(self.routes.topk_weights.flatten()[routes].double(), grad, input, output.values[unit])
        return None if found is None else routes[found]

    def correlated_elements(self, numerics: Numerics) -> int:
        # A rounded operand element reaches a whole row or column of dW.
        rounds_operands = self.case.gated or (numerics.tf32 and self.case.dtype == "fp32")
        return max(self.case.N, self.case.K) if rounds_operands else 1

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        ids = self.contributing.topk_ids
        for batch in in_batches(self._products(ids)):
            rows, terms = zip(*batch, strict=True)
            yield Piece(torch.cat(rows), self._estimate(Terms.joined(terms), numerics))
        yield from zero_pieces(self.idle_rows(ids), self.case.K)

    def idle_rows(self, ids: Tensor) -> Tensor:
        idle = ~torch.isin(torch.arange(self.case.E, device=self.device), ids)
        return idle.repeat_interleave(self.case.N).nonzero().flatten()

    def partial_sum(self, routes: Tensor, rows: slice, numerics: Numerics) -> Estimate:
        """What some of one expert's routes add to some rows of its gradient."""
        gates = self.routes.topk_weights.flatten()[routes, None].double()
        grad, input = self.rows_of("grad", routes)[:, rows].double(), self.rows_of("input", routes).double()
        return self._estimate(self._terms(gates, grad, input), numerics)

    def _products(self, ids: Tensor) -> Iterator[tuple[tuple[Tensor, Terms], int]]:
        """Some rows of dW at a time: their indices and their terms."""
        case = self.case
        step = rows_per_piece(case.K)
        for expert, gates, grad, input in wgrad_operands(
            self.operands["grad"],
            self.operands["input"],
            ids,
            case.E,
            self.routes.topk_weights,
            case.grad_per_route,
            case.input_per_route,
        ):
            for first in range(0, case.N, step):
                part = grad[:, first : first + step]
                rows = expert * case.N + first + torch.arange(part.shape[1], device=self.device)
                yield (rows, self._terms(gates, part, input)), len(rows) * case.K

    def _terms(self, gates: Tensor, grad: Tensor, input: Tensor) -> Terms:
        fmt, partners = self.format, grad.abs().sum(0)[:, None] + input.abs().sum(0)
        return Terms(
            Sums.of_product((gates * grad).T, input, self.gated_quantum),
            ((round_to(gates, fmt) - gates) * grad).T @ input,
            partners * fmt.least_normal * fmt.unit_roundoff,
        )

    def _estimate(self, terms: Terms, numerics: Numerics) -> Estimate:
        estimate = self.accumulated(terms, numerics, terms_are_adjacent=False)
        return with_narrow_roundings(estimate, terms.sums, declared_roundings(terms.sums, numerics), self.format)

    def baseline(self) -> Baseline:
        case, groups = self.case, Groups.of(self.routes)
        grad, input = (self.operands[name].bfloat16() for name in self.token_operands)
        grad_rows = groups.routes if case.grad_per_route else groups.routes // case.top_k
        input_rows = groups.routes if case.input_per_route else groups.routes // case.top_k
        gates = groups.gates(self.routes)
        return Baseline(
            "gather, gate and bf16 _grouped_mm",
            lambda: groups.multiply((grad[grad_rows] * gates).T, input[input_rows]),
        )


PROBLEM = WgradProblem
