"""Stage 2 on activations that stage 1 made, which unlike drawn ones are not built to sum exactly."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.architectures import FP32_FRACTION_BITS
from moeverify.formats.operand import lowest_bits
from moeverify.ops.stage2.problem import Stage2Problem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import rows_per_piece
from moeverify.oracle.summation import Numerics, Sums


class SecondStage(Stage2Problem):
    """Its activations are known."""

    def with_found_quantum(self) -> "SecondStage":
        """On exact data, the quantum that these very activations have."""
        if not self.case.is_exact:
            return self
        h, routes = self.operand("a"), self.contributing.live.flatten().nonzero()[:, 0]
        least = lowest_bits(self.quantum.new_zeros(()))
        for rows in routes.split(rows_per_piece(h.slot.used_width)) if len(routes) else ():
            least = least.minimum(lowest_bits(h.decode(rows)).min())
        quantum = least * self.operand("w").quantum()
        if self.case.bias:
            quantum = quantum.minimum(lowest_bits(self.operands["bias"].double()).amin(0))
        return replace(self, quantum=quantum)

    def product(self, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
        """A sum's own terms may share a larger quantum. The least of theirs is at least their harmonic sum."""
        sums = super().product(quantum, routes, a, w)
        if not self.case.is_exact:
            return sums
        own = (lowest_bits(a).reciprocal() @ lowest_bits(w).reciprocal()).reciprocal()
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

    def product(self, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
        reach, sizes = self.reach[routes], w.abs()
        # The errors of summing depend on the largest terms that there may be.
        sums = replace(Sums.of_product(a.abs() + reach, sizes, quantum), value=a @ w)
        noise = (self.likely_reach[routes].square() @ sizes.square()).sqrt()
        return _UncertainSums(**vars(sums), reach=reach @ sizes, noise=noise)

    def accumulated(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        assert isinstance(products, _UncertainSums)
        gates = self.routes.gates_of(routes).abs() if self.case.doweight else 1.0
        estimate = super().accumulated(routes, products, finished, numerics)
        return estimate.widened(gates * products.reach, torch.zeros_like(products.reach), gates * products.noise)
