"""What a stage 1 kernel gets, what it may return, and what it may be doing wrong."""

from collections.abc import Collection, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.conventions import with_advice
from moeverify.errors import UsageError
from moeverify.ops._stages.draws import StageDraws
from moeverify.ops._stages.problem import StageProblem
from moeverify.ops.activating import ActivatingProblem, activation_faults, before_activation
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, convention
from moeverify.ops.problem import Problem
from moeverify.ops.stage1 import Stage1Case, is_requantizable
from moeverify.oracle.activation import ARITHMETIC_ERROR
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import OutputForm
from moeverify.oracle.summation import Numerics, declared_roundings, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS
from moeverify.routing.routes import draw_routes
from moeverify_references.formats import E8M0_NAN

# Even under the least gate, a pre-activation is then 0 or beyond 40, where silu is exact.
SATURATING_EXPONENT = 8
# The output goes with the square of a token's factor, so the last of these reach fp32's least normal values.
_TOKEN_EXPONENTS = (0, 0, 12, 40, -12, -30, -56, -60, -62, -63, -64)


class Stage1Problem(StageProblem[Stage1Case], ActivatingProblem[Stage1Case]):
    own_bias_at = "after_gate"

    @classmethod
    def draw(cls, case: Stage1Case, draws: Draws, fp8: torch.dtype) -> Self:
        routes, plain_silu = draw_routes(case, draws), case.activation == "silu" and not case.swiglu_limit
        operands, quantum = StageDraws(case, routes, draws, fp8).operands(
            sparse_terms=4,
            exact_exponent=SATURATING_EXPONENT if plain_silu else None,
            token_exponents=_TOKEN_EXPONENTS,
            output_exponents=(-1, 0, 1),
        )
        return cls(case, routes, operands, quantum)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        formats, glu = arguments.formats("a", "w"), arguments.get("glu") in (None, True)
        tokens, depth = arguments.shape("a", formats["a_format"], 2)
        experts, outputs, _ = arguments.shape("w", formats["w_format"], 3)
        if glu and outputs % 2:
            raise UsageError(f"w has {outputs} rows for each expert, which cannot be halved into gate and up")
        sizes = {"T": tokens, "E": experts, "top_k": arguments.top_k(), "D": depth, "I": outputs // (1 + glu)}
        return cls.of_sizes(arguments, Stage1Case, **sizes, **formats)

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        """A kernel that does not name `requantize` may return either form."""
        case, told, element = self.case, "requantize" in parameters, self.operands["a"].dtype
        plain = None if told and case.requantize else self.result_dtype
        if not is_requantizable(case.a_format) or (told and not case.requantize):
            return OutputForm(self.result.axes, self.device, plain)
        return self.requantized_form(case.a_format, element, plain)

    def doubled(self) -> Self:
        row = torch.arange(2 * self.case.I, device=self.device)
        is_up = row % 2 if self.conventions.gate_and_up == "alternating" else row >= self.case.I
        return self.with_outputs_times(1 + is_up)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        # A clamp may turn NaN into its limit, so a token with a NaN scale need only leave the others unharmed.
        judged, a = self.routes, self.operand("a")
        if a.format.is_mx:
            judged = judged.without((self.operands["a_scale"] == E8M0_NAN).any(1, keepdim=True))
        for routes, products, sums in self.route_products(judged):
            z = self.accumulated(routes, products, sums, numerics)
            z = with_narrow_roundings(z, sums, declared_roundings(sums, numerics), self.fmt)
            h = self.activated(z.maybe_rounded(self.fmt) if self.conventions.rounds_before_activation else z)
            if self._gates_last:
                h = h * Estimate.exactly(self.routes.gates_of(routes))
                h = h if self.case.is_exact else h.widened(ARITHMETIC_ERROR * h.largest)
            yield Piece(routes, h, slice(self.result.used_width))

    def terms_of(self, row: int) -> dict[str, Tensor]:
        """Its sums pass through the activation."""
        return {}

    def factors(self, routes: Tensor) -> Tensor:
        gates = super().factors(routes)
        return torch.ones_like(gates) if self._gates_last else gates

    @property
    def _gates_last(self) -> bool:
        return self.case.doweight and self.conventions.gate_at == "after_activation"

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from super().faults(scene)
        yield from activation_faults(self)
        if self.case.doweight:
            yield other_place_of_the_gate(self)
        for narrowing in NARROWINGS:
            words = f"the pre-activation is {narrowing.words}"
            words = with_advice(words, rounds_before_activation=True) if narrowing.is_rounding_to(self.fmt) else words
            yield Hypothesis(narrowing.cause, words, before_activation(self, narrowing.of))


def other_place_of_the_gate(problem: Problem[Any]) -> Hypothesis:
    when, other = ("after", "before") if problem.conventions.gate_at == "before_activation" else ("before", "after")
    words = f"the gate is applied {when} the activation, not {other} it"
    return convention(problem, Cause.WRONG_GATES, words, gate_at=f"{when}_activation")


PROBLEM = Stage1Problem
