"""What an activation's kernel gets, and what it may return. Its bounds and faults are those of stage 1's last step."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch

from moeverify.cases.draws import Draws
from moeverify.conventions import with_advice
from moeverify.errors import UsageError
from moeverify.formats.operand import FLOAT_DTYPES, float_format_of
from moeverify.ops.activating import ActivatingProblem, activation_faults
from moeverify.ops.activation import ActivationCase
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, varied
from moeverify.ops.problem import Baseline
from moeverify.oracle.activation import ARITHMETIC_ERROR, activated
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece, rows_per_piece, zero_pieces
from moeverify.oracle.output import OutputForm
from moeverify.oracle.summation import Numerics
from moeverify.outcome import Cause
from moeverify.product.narrowing import between
from moeverify.routing.routes import Routes
from moeverify_references.formats import FORMAT_OF_DTYPE, FloatFormat, power_of_two, round_to


@dataclass(frozen=True, eq=False)
class ActivationProblem(ActivatingProblem[ActivationCase]):
    fp8: torch.dtype

    @classmethod
    def draw(cls, case: ActivationCase, draws: Draws, fp8: torch.dtype) -> Self:
        shape, dtype = case.slots[0].shape, FLOAT_DTYPES[case.dtype]
        z = draws.bell("z", *shape, dtype=dtype).mul_(4)
        if case.data == "wide":  # Up to 128, where exp overflows fp32 and a product still fits fp16.
            z *= power_of_two(draws.choice("exponents", [-12, -4, 0, 3, 3], *shape)).to(dtype)
        return cls(case, Routes.all_live(case, draws.device), {"z": z}, z.new_zeros(1), fp8)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        z, halves = arguments.tensor("z", (None, None), *FLOAT_DTYPES.values()), 1 + (arguments.get("glu") is not False)
        if z.shape[1] % halves:
            raise UsageError(f"z has {z.shape[1]} columns, which cannot be halved into gate and up")
        dtype = float_format_of(z.dtype)
        plain = {"a_format": ""} if arguments.get("a_format") == dtype else {}
        told = Arguments({**arguments.values, **plain})
        case = told.case(ActivationCase, T=len(z), I=z.shape[1] // halves, dtype=dtype)
        return cls(case, Routes.all_live(case, z.device), {"z": z}, z.new_zeros(1), arguments.fp8())

    @property
    def uses_gates(self) -> bool:
        return False

    @property
    def fmt(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[FLOAT_DTYPES[self.case.dtype]]

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "a_format": self.result.format, "fnuz": self.fp8 == torch.float8_e4m3fnuz}

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        if not self.case.a_format:
            return super().logical_form(parameters)
        return self.requantized_form(self.result.format, self.fp8, None)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        z, is_live = self.operand("z"), self.routes.live[:, 0]
        yield from zero_pieces((~is_live).nonzero().flatten(), self.case.I)
        for rows in is_live.nonzero().flatten().split(rows_per_piece(z.slot.shape[1])) if is_live.any() else ():
            h = self.activated(Estimate.exactly(z.decode(rows))).rounded(numerics.extra_roundings, self.fmt)
            yield Piece(rows, h.maybe_rounded(self.fmt) if self.case.a_format else h)

    def doubled(self) -> Self:
        raise UsageError("an activation is not linear")

    def baseline(self) -> Baseline:
        halves = self.operands["z"].chunk(1 + self.case.glu, 1)
        return Baseline("eager silu and a product", lambda: torch.nn.functional.silu(halves[0]) * halves[-1])

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        def in_two_steps(problem: ActivationProblem, z: Estimate) -> Estimate:
            (g, u), activation = problem.gate_and_up(z), problem.activation()
            # At this value of up, its factor is 1.
            one = Estimate.exactly(torch.full_like(g.value, float(activation.name != "swiglu")))
            gate = activated(activation, g, one)
            h = between(round_to(gate.low, self.fmt), round_to(gate.high, self.fmt)) * u.through(activation.up)
            return h.widened(ARITHMETIC_ERROR * h.largest)

        yield from activation_faults(self)
        if self.case.glu and self.case.activation != "situv2" and self.case.dtype != "fp32":
            words = with_advice(
                f"the activated gate is rounded to {self.case.dtype} before the product", extra_roundings=1
            )
            yield Hypothesis(Cause.NARROW_INTERMEDIATE, words, varied(self, activated=in_two_steps))


PROBLEM = ActivationProblem
