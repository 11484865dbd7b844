"""Stage 2 on activations that stage 1 made, which unlike drawn ones are not built to sum exactly."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from moeverify.architectures import FP32_FRACTION_BITS
from moeverify.ops.stage2.problem import Stage2Problem
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import rows_per_piece
from moeverify.verdict.summation import Numerics, Sums
from moeverify_references import E2M1, decode_e8m0, dequantize
from moeverify_references.formats import FORMAT_OF_DTYPE
from moeverify_references.mx import BLOCK
from moeverify_references.stages import expert_operands

_FLOAT64_SIGNIFICAND_BITS = 53
# Above any power of two that divides an fp32 number.
_NO_LIMIT = 2.0**128


class SecondStage(Stage2Problem):
    """Its activations are known."""

    def with_found_quantum(self) -> "SecondStage":
        """On exact data, the quantum that these very activations have."""
        if not self.case.is_exact:
            return self
        a, a_scale, _, w_scale = (self.operands[name] for name in self.case.operands)
        depth = self.case.I - self.case.inter_dim_pad
        routes = self.contributing.live.flatten().nonzero()[:, 0]
        codes, scales = a.view(torch.uint8).flatten(0, 1), a_scale.flatten(0, 1)
        least = self.quantum.new_full((), _NO_LIMIT)
        for rows in routes.split(rows_per_piece(depth)) if len(routes) else ():
            h = dequantize(codes[rows, :depth], scales[rows, : depth // BLOCK], FORMAT_OF_DTYPE[a.dtype])
            least = least.minimum(_lowest_bits(h).min())
        quantum = least * decode_e8m0(w_scale[..., : depth // BLOCK].amin((0, 2))) * 2.0**-E2M1.mantissa_bits
        if self.case.bias:
            quantum = quantum.minimum(_lowest_bits(self.operands["bias"].double()).amin(0))
        return replace(self, quantum=quantum)

    def product(self, a: Tensor, w: Tensor, quantum: Tensor) -> Sums:
        """A sum's own terms may share a larger quantum. The least of theirs is at least their harmonic sum."""
        sums = super().product(a, w, quantum)
        if not self.case.is_exact:
            return sums
        own = (_lowest_bits(a).reciprocal() @ _lowest_bits(w).reciprocal()).reciprocal()
        return replace(sums, quantum=sums.quantum.maximum(own))

    def accumulated(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        """A sum that is exact in fp32 need not be so in an FP8 instruction."""
        kept = min(numerics.accumulator.fp8_kept_bits, FP32_FRACTION_BITS)
        products = replace(products, quantum=products.quantum * (products.inexact_magnitude(kept) == 0))
        return super().accumulated(routes, products, finished, numerics)


@dataclass(frozen=True)
class _UncertainSums(Sums):
    """How far the activations may move each sum at most, and the deviation by which they are likely to."""

    reach: Tensor
    noise: Tensor


@dataclass(frozen=True, eq=False)
class UncertainSecondStage(Stage2Problem):
    """Each activation may be off by `reach`, but is unlikely to be by more than `likely_reach`. Both are by route."""

    reach: Tensor
    likely_reach: Tensor

    def route_products(self, ids: Tensor, outputs: slice, k_pad: int = 0) -> Iterator[tuple[Tensor, Sums]]:
        a, a_scale, w, w_scale = (self.operands[name] for name in self.case.operands)
        for _, routes, rows, weight in expert_operands(a, a_scale, w[:, outputs], w_scale[:, outputs], ids, k_pad):
            step, sizes = rows_per_piece(len(weight)), weight.abs().T
            for some_routes, some_rows in zip(routes.split(step), rows.split(step), strict=True):
                reach, likely = self.reach[some_routes], self.likely_reach[some_routes]
                # The errors of summing depend on the largest terms that there may be.
                largest = Sums.of_product(some_rows.abs() + reach, sizes, self.quantum[outputs])
                figures = {item.name: getattr(largest, item.name) for item in fields(Sums)}
                figures |= {"value": some_rows @ weight.T, "reach": reach @ sizes}
                yield some_routes, _UncertainSums(**figures, noise=(likely.square() @ sizes.square()).sqrt())

    def accumulated(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        assert isinstance(products, _UncertainSums)
        gates = self.routes.topk_weights.flatten()[routes, None].double().abs() if self.case.doweight else 1.0
        estimate = super().accumulated(routes, products, finished, numerics)
        return estimate.widened(gates * products.reach, torch.zeros_like(products.reach), gates * products.noise)


def _lowest_bits(values: Tensor) -> Tensor:
    """The largest power of two that divides each value."""
    fraction, _ = torch.frexp(values.nan_to_num(0, 0, 0))
    significand = (fraction * 2.0**_FLOAT64_SIGNIFICAND_BITS).long()
    odd_part = significand // (significand & -significand).clamp(min=1)
    return torch.where(odd_part == 0, _NO_LIMIT, values / odd_part)
