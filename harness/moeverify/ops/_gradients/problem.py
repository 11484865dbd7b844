"""What the problems of the two gradients share."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor

from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.routes import LEAST_EXACT_GATE, Routes, draw_routes
from moeverify.ops._gradients import GradientCase
from moeverify.ops._gradients.operands import DTYPES, by_token
from moeverify.ops.problem import Problem
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.summation import Numerics, Sums, summed_in_fp32
from moeverify_references.formats import FORMAT_OF_DTYPE, FloatFormat

GradientCaseType = TypeVar("GradientCaseType", bound=GradientCase)

# TF32 keeps 10 fraction bits of each operand, by truncation at worst.
_TF32_CUT = 2.0**-10


@dataclass(frozen=True)
class Terms:
    """Sums of gated products, the systematic effect of roundings in gating, and the most that underflow can add."""

    sums: Sums
    gate_error: Tensor
    underflow: Tensor

    @staticmethod
    def joined(parts: "tuple[Terms, ...]") -> "Terms":
        return Terms(
            Sums.joined([part.sums for part in parts]),
            torch.cat([part.gate_error for part in parts]),
            torch.cat([part.underflow for part in parts]),
        )


def given_grad(arguments: Arguments) -> tuple[Tensor, int, int]:
    """(grad, T, top_k)."""
    grad, top_k = arguments.tensor("grad", (None, None), *DTYPES.values()), arguments.top_k()
    tokens = len(grad) // top_k if arguments.get("grad_per_route") else len(grad)
    return grad, tokens, top_k


class GradientProblem(Problem[GradientCaseType]):
    peers_use_cosine = True

    @staticmethod
    @abstractmethod
    def draw_operands(case: GradientCaseType, routes: Routes, draws: Draws) -> tuple[Tensor, Tensor, float]:
        """(grad, the other operand, a power of two that divides their products or 0). It may change the routes."""

    @classmethod
    def draw(cls, case: GradientCaseType, draws: Draws, fp8: torch.dtype) -> Self:
        routes = draw_routes(case, draws)
        if not case.gated:
            routes.topk_weights.fill_(1)
        grad, other, quantum = cls.draw_operands(case, routes, draws)
        operands = {name: each.to(DTYPES[case.dtype]) for name, each in zip(case.operands, (grad, other), strict=True)}
        if case.extra == "nan_under_zero_gate" and case.gated:
            for name in cls.token_operands:
                by_token(case, operands[name])[(routes.topk_weights == 0).all(1)] = torch.nan
        return cls(case, routes, operands, torch.full((1,), quantum, dtype=torch.float64, device=draws.device))

    @classmethod
    def of_operands(
        cls, arguments: Arguments, case_type: type[GradientCaseType], grad: Tensor, other: Tensor, **sizes: int
    ) -> Self:
        dtype = next(name for name in DTYPES if DTYPES[name] == grad.dtype)
        case = arguments.case(case_type, dtype=dtype, gated=arguments.has_gates, **sizes)
        arguments.tensor("grad", (case.grad_rows, case.N), grad.dtype)
        operands = dict(zip(case.operands, (grad, other), strict=True))
        return cls(case, arguments.routes(case), operands, grad.new_zeros(1, dtype=torch.float64))

    @property
    def uses_gates(self) -> bool:
        return self.case.gated

    @property
    def format(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[DTYPES[self.case.dtype]]

    @property
    def gated_quantum(self) -> Tensor:
        return self.quantum * (LEAST_EXACT_GATE if self.case.gated else 1)

    @property
    def per_route_operands(self) -> list[str]:
        return [name for name in self.token_operands if getattr(self.case, f"{name}_per_route")]

    def unread(self) -> dict[str, Tensor]:
        return dict.fromkeys(self.per_route_operands, ~self.routes.live.reshape(-1, 1))

    def rows_of(self, name: str, routes: Tensor) -> Tensor:
        return self.operands[name][routes if name in self.per_route_operands else routes // self.case.top_k]

    def doubled(self) -> Self:
        grad, other = self.case.operands
        return replace(self, operands={grad: self.operands[grad] * -2, other: -self.operands[other]})

    def accumulated(self, terms: Terms, numerics: Numerics, terms_are_adjacent: bool) -> Estimate:
        """The fp32 sum, of operands that may have been gated, rounded and cut to TF32."""
        sums = terms.sums
        estimate = summed_in_fp32(sums, numerics.accumulator, terms_are_adjacent)
        # Exact data passes through every rounding of an operand unchanged.
        if self.case.is_exact:
            return estimate
        unit, spread = self.format.unit_roundoff, sums.energy.sqrt()
        if self.case.gated:
            estimate = estimate.widened(
                (2 + unit) * unit * sums.magnitude + terms.underflow,
                drift=terms.gate_error.abs() + terms.underflow,
                noise=unit * spread / math.sqrt(3),
            )
        # A 16-bit operand fits TF32, unless it has been gated in fp32.
        cut_operands = 2 if self.case.dtype == "fp32" else int(self.case.gated)
        if numerics.tf32 and cut_operands:
            cut = cut_operands * _TF32_CUT
            estimate = estimate.widened(
                cut * sums.magnitude, drift=cut / 2 * sums.value.abs(), noise=_TF32_CUT * spread / 2
            )
        return estimate
