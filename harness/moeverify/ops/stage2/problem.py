"""What a stage 2 kernel gets, and what it may return."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from moeverify.architectures import IEEE
from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.poison import Poison, as_bits
from moeverify.operands.routes import LEAST_EXACT_GATE, Routes, draw_routes
from moeverify.ops._a8w4.expert_masks import with_local_ids
from moeverify.ops._a8w4.operands import Recipe, draw_operands
from moeverify.ops._a8w4.problem import StageProblem, given_operands
from moeverify.ops.stage2 import Stage2Case
from moeverify.ops.stage2.route_out import RouteOutForm, maybe_in_route_out
from moeverify.ops.token_sums import Addends, summed_by_token
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece
from moeverify.verdict.output import OutputForm
from moeverify.verdict.summation import Numerics, Sums, summed_in_fp32, with_narrow_roundings
from moeverify_references.formats import BF16

_WIDE_GATE_FACTORS = (1.0, 1.0, 2.0**-8, 2.0**-18, 2.0**6)


class Stage2Problem(StageProblem[Stage2Case]):
    @classmethod
    def draw(cls, case: Stage2Case, draws: Draws, fp8: torch.dtype) -> Self:
        recipe = Recipe(
            rows=(case.T, case.top_k),
            outputs=case.D,
            depth=case.I,
            used_depth=case.I - case.inter_dim_pad,
            sparse_terms=4 if case.top_k <= 4 else 2 if case.top_k <= 8 else 1,
            exact_exponent=-3,
            token_exponents=(0, 0, 20, -20, 60, -60),
            output_exponents=(0, 20, -20),
        )
        routes = draw_routes(case, draws)
        operands, quantum = draw_operands(case, recipe, routes, draws, fp8)
        if case.data == "wide":
            routes.topk_weights.mul_(draws.choice("gate factor", _WIDE_GATE_FACTORS, case.T)[:, None])
        if case.data == "cancel":
            _make_slots_cancel(routes, operands)
        if case.extra == "nan_under_zero_gate" and case.doweight:
            as_bits(operands["a"])[routes.topk_weights == 0] = Poison.NAN.byte(fp8)
        return cls(case, routes, operands, quantum)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        a, w = given_operands(arguments, a_axes=3)
        arguments = with_local_ids(arguments, len(w))
        case = arguments.case(Stage2Case, T=len(a), E=len(w), top_k=a.shape[1], D=w.shape[1], I=a.shape[2])
        return cls.of_operands(arguments, case, a, w)

    def unread(self) -> dict[str, Tensor]:
        """Stage 1 writes neither the rows of dropped routes nor the padded columns."""
        masks = {}
        for name in self.case.operands:
            columns = self.operands[name].shape[-1]
            padded = torch.arange(columns, device=self.device) * self.case.I >= columns * (
                self.case.I - self.case.inter_dim_pad
            )
            masks[name] = padded | ~self.routes.live[..., None] if name in self.token_operands else padded
        return masks

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        case = self.case
        if case.reduce:
            return OutputForm({"token": case.T, "d": case.D}, self.device, torch.bfloat16)
        axes = {"token": case.T, "slot": case.top_k, "d": case.D}
        if case.out_mode == "fp8":
            return RouteOutForm(axes, self.device, None, torch.float8_e4m3fn)
        return OutputForm(axes, self.device, torch.bfloat16)

    def doubled(self) -> Self:
        operands = {**self.operands, "w_scale": self.operands["w_scale"] + 1}
        if self.case.bias:
            operands["bias"] = operands["bias"] * 2
        return replace(self, operands=operands)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        if not self.case.reduce:
            return self._expected_routes(numerics)
        addends, reduced = partial(self._addends, numerics), partial(self._reduced, numerics)
        return summed_by_token(self.contributing, self.case.D, addends, reduced)

    def _expected_routes(self, numerics: Numerics) -> Iterator[Piece]:
        everything = slice(None)
        for routes, products in self.route_products(self.routes.topk_ids, everything, self.case.inter_dim_pad):
            sums = self.with_true_quantum(self.finished(routes, products, everything))
            yield Piece(routes, self.unrounded_route(routes, products, sums, numerics))

    def finished(self, routes: Tensor, products: Sums, outputs: slice) -> Sums:
        return self.gated(routes, self.biased(routes, products, outputs))

    def unrounded_route(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        y = self.accumulated(routes, products, finished, numerics)
        return with_narrow_roundings(y, finished, numerics.extra_roundings, BF16)

    def route(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        """What each route adds to its token, unless it is stored in MXFP8."""
        return self.unrounded_route(routes, products, finished, numerics).maybe_rounded(BF16)

    def _addends(self, numerics: Numerics, columns: slice) -> Iterator[Addends]:
        for routes, products in self.route_products(self.contributing.topk_ids, columns, self.case.inter_dim_pad):
            sums = self.with_true_quantum(self.finished(routes, products, columns))
            y = self.route(routes, products, sums, numerics)
            y = maybe_in_route_out(y) if self.case.out_mode == "fp8" else y
            yield Addends(routes, y, (y.largest, sums.magnitude))

    def _reduced(self, numerics: Numerics, total: Estimate, figures: Sequence[Tensor], columns: slice) -> Estimate:
        value, (route_magnitude, product_magnitude) = total.value, figures
        count = value.new_full((1, 1), self.case.top_k)
        quantum = self.quantum[columns] * (LEAST_EXACT_GATE if self.case.doweight else 1)
        routes = self.with_true_quantum(Sums(value, route_magnitude, route_magnitude**2, count, quantum))
        # A kernel may keep one accumulator for all of a token's routes, so exactness depends on every product.
        adding = summed_in_fp32(replace(routes, magnitude=product_magnitude), IEEE, terms_are_adjacent=True)
        estimate = total.widened(adding.radius, adding.drift, adding.noise)
        # The first atomic addition is to zero, and the last is the output's own rounding.
        atomics = max(0, self.case.top_k - 2) * (self.case.out_mode == "atomic")
        roundings = self.case.top_k if numerics.accumulates_in_output else atomics
        return with_narrow_roundings(estimate, routes, roundings, BF16)


def _make_slots_cancel(routes: Routes, operands: dict[str, Tensor]) -> None:
    """All of a token's routes compute the same row, and each odd slot undoes most of the one before it."""
    for name, operand in operands.items():
        bits = as_bits(operand)
        bits[:] = (bits[:, :1] if name in Stage2Problem.token_operands else bits[:1]).clone()
    paired = routes.topk_weights.shape[1] // 2 * 2
    undone = routes.topk_weights[:, 0:paired:2] * -0.9375
    odd = routes.topk_weights[:, 1:paired:2]
    odd[:] = torch.where(undone != 0, undone, odd)


PROBLEM = Stage2Problem
