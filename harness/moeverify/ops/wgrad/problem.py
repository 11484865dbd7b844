"""What a wgrad kernel gets, and what it may return."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.operands.draws import Draws
from moeverify.operands.routes import LEAST_EXACT_GATE, Routes, draw_routes
from moeverify.ops.grouped_mm import Groups
from moeverify.ops.problem import Baseline, Problem
from moeverify.ops.wgrad import WgradCase, names_gates
from moeverify.ops.wgrad.operands import DTYPES, draw_operands
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece, in_batches, rows_per_piece, zero_pieces
from moeverify.verdict.output import OutputForm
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

    @property
    def uses_gates(self) -> bool:
        return self.case.gated

    @property
    def _format(self) -> FloatFormat:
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
        grad, input = (self._rows_per_route(name) for name in self.token_operands)
        gated = (grad.float() * gates).to(grad.dtype)
        return type(self)(
            quantum=self.quantum,
            case=case.but(T=case.routes, top_k=1, gated=False, grad_per_route=False, input_per_route=False),
            routes=Routes(self.routes.topk_ids.reshape(-1, 1), torch.ones_like(gates), case.E),
            operands={"grad": gated.masked_fill(gates == 0, 0), "input": input.nan_to_num()},
        )

    def _rows_per_route(self, name: str) -> Tensor:
        rows = self.operands[name]
        return rows if getattr(self.case, f"{name}_per_route") else rows.repeat_interleave(self.case.top_k, dim=0)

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
        idle = ~torch.isin(torch.arange(case.E, device=self.device), ids)
        yield from zero_pieces(idle.repeat_interleave(case.N).nonzero().flatten(), case.K)

    def _products(self, ids: Tensor) -> Iterator[tuple[tuple[Tensor, Sums, Tensor, Tensor], int]]:
        """For some rows of dW: (their indices, their sums, the effect of rounding the gates, of underflow)."""
        case, fmt = self.case, self._format
        quantum = self.quantum * (LEAST_EXACT_GATE if case.gated else 1)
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
            gate_rounding = round_to(gates, fmt) - gates
            for first in range(0, case.N, step):
                part = grad[:, first : first + step]
                sums = Sums.of_product((gates * part).T, input, quantum)
                rows = expert * case.N + first + torch.arange(part.shape[1], device=self.device)
                partners = part.abs().sum(0)[:, None] + input.abs().sum(0)
                underflow = partners * fmt.least_normal * fmt.unit_roundoff
                yield (rows, sums, (gate_rounding * part).T @ input, underflow), sums.value.numel()

    def _estimate(self, sums: Sums, gate_error: Tensor, underflow: Tensor, numerics: Numerics) -> Estimate:
        estimate = summed_in_fp32(sums, numerics.accumulator, terms_are_adjacent=False)
        fmt, spread = self._format, sums.energy.sqrt()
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
