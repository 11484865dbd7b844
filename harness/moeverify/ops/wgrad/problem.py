"""What a wgrad kernel gets, and what it may return."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.routes import LEAST_EXACT_GATE, Routes, draw_routes
from moeverify.ops.grouped_mm import Groups
from moeverify.ops.problem import Baseline, Problem
from moeverify.ops.wgrad import WgradCase, names_gates
from moeverify.ops.wgrad.attribution import misweighted
from moeverify.ops.wgrad.operands import DTYPES, draw_operands
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece, in_batches, rows_per_piece, zero_pieces
from moeverify.verdict.output import Output, OutputForm
from moeverify.verdict.summation import (
    Numerics,
    Sums,
    declared_roundings,
    summed_in_fp32,
    with_narrow_roundings,
)
from moeverify_references.formats import FORMAT_OF_DTYPE, FloatFormat, round_to
from moeverify_references.weight_gradient import wgrad_operands

# TF32 keeps 10 fraction bits of each operand, by truncation at worst.
_TF32_CUT = 2.0**-10


class WgradProblem(Problem[WgradCase]):
    token_operands = ("grad", "input")
    peers_use_cosine = True

    @classmethod
    def draw(cls, case: WgradCase, draws: Draws, fp8: torch.dtype) -> Self:
        routes = draw_routes(case, draws)
        if not case.gated:
            routes.topk_weights.fill_(1)
        operands, quantum = draw_operands(case, routes, draws)
        return cls(case, routes, operands, torch.full((1,), quantum, dtype=torch.float64, device=draws.device))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        grad, top_k = arguments.tensor("grad", (None, None), *DTYPES.values()), arguments.top_k()
        tokens = len(grad) // top_k if arguments.get("grad_per_route") else len(grad)
        rows = tokens * top_k if arguments.get("input_per_route") else tokens
        input = arguments.tensor("input", (rows, None), grad.dtype)
        sizes = {"N": grad.shape[1], "K": input.shape[1]}
        if (shape := arguments.get("weight_shape")) is not None and tuple(shape)[1:] != tuple(sizes.values()):
            raise UsageError(f"weight_shape is {tuple(shape)}, but grad and input give (E, {sizes['N']}, {sizes['K']})")
        experts = arguments.count("num_experts") if shape is None else int(shape[0])
        dtype = next(name for name in DTYPES if DTYPES[name] == grad.dtype)
        case = arguments.case(
            WgradCase, T=tokens, E=experts, top_k=top_k, dtype=dtype, gated=arguments.has_gates, **sizes
        )
        return cls(case, arguments.routes(case), {"grad": grad, "input": input}, grad.new_zeros(1, dtype=torch.float64))

    @property
    def uses_gates(self) -> bool:
        return self.case.gated

    @property
    def format(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[DTYPES[self.case.dtype]]

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "weight_shape": (self.case.E, self.case.N, self.case.K)}

    def unread(self) -> dict[str, Tensor]:
        dropped = ~self.routes.live.reshape(-1, 1)
        return {name: dropped for name in self.operands if getattr(self.case, f"{name}_per_route")}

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

    def rows_of(self, name: str, routes: Tensor) -> Tensor:
        return self.operands[name][routes if getattr(self.case, f"{name}_per_route") else routes // self.case.top_k]

    def misweighted_routes(self, output: Output, unit: int) -> Tensor | None:
        routes = (self.routes.topk_ids.flatten() == unit).nonzero().flatten()
        grad, input = (self.rows_of(name, routes).double() for name in self.token_operands)
        found = misweighted(self.routes.topk_weights.flatten()[routes].double(), grad, input, output.values[unit])
        return None if found is None else routes[found]

    def doubled(self) -> Self:
        operands = {"grad": self.operands["grad"] * -2, "input": -self.operands["input"]}
        return replace(self, operands=operands)

    def correlated_elements(self, numerics: Numerics) -> int:
        # A rounded operand element reaches a whole row or column of dW.
        rounds_operands = self.case.gated or (numerics.tf32 and self.case.dtype == "fp32")
        return max(self.case.N, self.case.K) if rounds_operands else 1

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        case = self.case
        ids = self.routes.contributing_ids(case.gated)
        for batch in in_batches(self._products(ids)):
            rows, sums, gate_errors, underflows = zip(*batch, strict=True)
            estimate = self._estimate(Sums.joined(sums), torch.cat(gate_errors), torch.cat(underflows), numerics)
            yield Piece(torch.cat(rows), estimate)
        yield from zero_pieces(self.idle_rows(ids), case.K)

    def idle_rows(self, ids: Tensor) -> Tensor:
        idle = ~torch.isin(torch.arange(self.case.E, device=self.device), ids)
        return idle.repeat_interleave(self.case.N).nonzero().flatten()

    def partial_sum(self, routes: Tensor, rows: slice, numerics: Numerics) -> Estimate:
        """What some of one expert's routes add to some rows of its gradient."""
        gates = self.routes.topk_weights.flatten()[routes, None].double()
        grad, input = self.rows_of("grad", routes)[:, rows].double(), self.rows_of("input", routes).double()
        return self._estimate(*self._terms(gates, grad, input), numerics)

    def _products(self, ids: Tensor) -> Iterator[tuple[tuple[Tensor, Sums, Tensor, Tensor], int]]:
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
                yield (rows, *self._terms(gates, part, input)), len(rows) * case.K

    def _terms(self, gates: Tensor, grad: Tensor, input: Tensor) -> tuple[Sums, Tensor, Tensor]:
        """(the sums, the effect of rounding the gates, the most that underflow can add)."""
        fmt, quantum = self.format, self.quantum * (LEAST_EXACT_GATE if self.case.gated else 1)
        partners = grad.abs().sum(0)[:, None] + input.abs().sum(0)
        return (
            Sums.of_product((gates * grad).T, input, quantum),
            ((round_to(gates, fmt) - gates) * grad).T @ input,
            partners * fmt.least_normal * fmt.unit_roundoff,
        )

    def _estimate(self, sums: Sums, gate_error: Tensor, underflow: Tensor, numerics: Numerics) -> Estimate:
        estimate = summed_in_fp32(sums, numerics.accumulator, terms_are_adjacent=False)
        fmt, spread = self.format, sums.energy.sqrt()
        # Exact data passes through every rounding of an operand unchanged.
        if self.case.gated and not self.case.is_exact:
            unit = fmt.unit_roundoff
            estimate = estimate.widened(
                (2 + unit) * unit * sums.magnitude + underflow,
                drift=gate_error.abs() + underflow,
                noise=unit * spread / math.sqrt(3),
            )
        # A 16-bit operand fits TF32, unless it has been gated in fp32.
        cut_operands = 2 if self.case.dtype == "fp32" else int(self.case.gated)
        if numerics.tf32 and cut_operands and not self.case.is_exact:
            cut = cut_operands * _TF32_CUT
            estimate = estimate.widened(
                cut * sums.magnitude, drift=cut / 2 * sums.value.abs(), noise=_TF32_CUT * spread / 2
            )
        return with_narrow_roundings(estimate, sums, declared_roundings(sums, numerics), fmt)

    def baseline(self) -> Baseline:
        case, groups = self.case, Groups.of(self.routes)
        grad, input = (self.operands[name].bfloat16() for name in self.token_operands)
        grad_rows = groups.routes if case.grad_per_route else groups.routes // case.top_k
        input_rows = groups.routes if case.input_per_route else groups.routes // case.top_k
        gates = self.routes.topk_weights.flatten()[groups.routes].masked_fill(groups.padding, 0).bfloat16()
        return Baseline(
            "gather, gate and bf16 _grouped_mm",
            lambda: groups.multiply((grad[grad_rows] * gates[:, None]).T, input[input_rows]),
        )


PROBLEM = WgradProblem
