"""What a stage 1 kernel gets, and what it may return."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.routes import draw_routes
from moeverify.ops._a8w4.expert_masks import with_local_ids
from moeverify.ops._a8w4.operands import Recipe, draw_operands
from moeverify.ops._a8w4.problem import StageProblem, given_operands
from moeverify.ops.stage1 import Stage1Case
from moeverify.verdict.activation import activated
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece
from moeverify.verdict.output import OutputForm
from moeverify.verdict.summation import Numerics, Sums, declared_roundings, with_narrow_roundings
from moeverify_references import Activation
from moeverify_references.formats import BF16, E8M0_NAN

# Even under the least gate, a pre-activation is then 0 or beyond 40, where silu is exact.
_SATURATING_EXPONENT = 8
# The output goes with the square of a token's factor, so the last of these reach fp32's least normal values.
_TOKEN_EXPONENTS = (0, 0, 12, 40, -12, -30, -56, -60, -62, -63, -64)


class Stage1Problem(StageProblem[Stage1Case]):
    @classmethod
    def draw(cls, case: Stage1Case, draws: Draws, fp8: torch.dtype) -> Self:
        plain_silu = case.activation == "silu" and not case.swiglu_limit
        recipe = Recipe(
            rows=(case.T,),
            outputs=2 * case.I,
            depth=case.D,
            used_depth=case.D,
            sparse_terms=4,
            exact_exponent=_SATURATING_EXPONENT if plain_silu else None,
            token_exponents=_TOKEN_EXPONENTS,
            output_exponents=(-1, 0, 1),
        )
        routes = draw_routes(case, draws)
        return cls(case, routes, *draw_operands(case, recipe, routes, draws, fp8))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        a, w = given_operands(arguments, a_axes=2)
        arguments = with_local_ids(arguments, len(w))
        if w.shape[1] % 2:
            raise UsageError(f"w has {w.shape[1]} rows for each expert, which cannot be halved into gate and up")
        case = arguments.case(Stage1Case, T=len(a), E=len(w), top_k=arguments.top_k(), D=a.shape[1], I=w.shape[1] // 2)
        return cls.of_operands(arguments, case, a, w)

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        """A kernel that does not name `requantize` may return either form."""
        case, told = self.case, "requantize" in parameters
        return OutputForm(
            {"token": case.T, "slot": case.top_k, "i": case.I},
            self.device,
            None if told and case.requantize else torch.bfloat16,
            None if told and not case.requantize else self.operands["a"].dtype,
        )

    def doubled(self) -> Self:
        up = torch.arange(2 * self.case.I, device=self.device) >= self.case.I
        operands = {**self.operands, "w_scale": self.operands["w_scale"] + up[:, None]}
        if self.case.bias:
            operands["bias"] = operands["bias"] * (1 + up)
        return replace(self, operands=operands)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        case, everything = self.case, slice(None)
        # A clamp may turn NaN into its limit, so a token with a NaN scale need only leave the others unharmed.
        ids = self.routes.topk_ids.masked_fill((self.operands["a_scale"] == E8M0_NAN).any(1, keepdim=True), -1)
        for routes, products in self.route_products(ids, everything):
            sums = self.with_true_quantum(self.finished(routes, products, everything))
            z = self.accumulated(routes, products, sums, numerics)
            z = with_narrow_roundings(z, sums, declared_roundings(sums, numerics), BF16)
            yield Piece(routes, self.activated(z), slice(case.I - case.inter_dim_pad))

    def finished(self, routes: Tensor, products: Sums, outputs: slice) -> Sums:
        return self.biased(routes, self.gated(routes, products), outputs)

    def activation(self) -> Activation:
        case = self.case
        return Activation(case.activation, case.swiglu_limit, case.situ_beta, case.situ_linear_beta)

    def gate_and_up(self, z: Estimate) -> tuple[Estimate, Estimate]:
        size, width = self.case.I, self.case.I - self.case.inter_dim_pad
        return z.columns(slice(width)), z.columns(slice(size, size + width))

    def activated(self, z: Estimate) -> Estimate:
        return activated(self.activation(), *self.gate_and_up(z))


PROBLEM = Stage1Problem
