"""One expert's share of a layer's output and gradients, with every error carried through the later steps.

Training libraries store each intermediate in the operands' dtype, and apply the gate at whichever step suits them. The
counts below allow for all of those at once.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from moeverify.oracle.activation import FUNCTION_ERROR, activated, slopes
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.summation import (
    LEAST_PARTIAL_SUM,
    Numerics,
    Sums,
    declared_roundings,
    summed_in_fp32,
    with_narrow_roundings,
    with_tf32,
)
from moeverify_references import Activation
from moeverify_references.formats import FP32, FloatFormat, round_to

# The activated gate, its product with up, and that with the routing gate.
_ROUNDINGS_OF_H = 3
# Its two products, and that with the routing gate.
_ROUNDINGS_OF_DZ = 3


@dataclass(frozen=True)
class ExpertPass:
    """The tensors are float64. The rows of `x`, `grad` and `gates` are the expert's routes, and w1 is in halves."""

    x: Tensor
    grad: Tensor
    gates: Tensor
    w1: Tensor
    w2: Tensor
    activation: Activation
    fmt: FloatFormat
    numerics: Numerics
    # Whether the errors of different terms are independent, so that only likely ones need be allowed.
    is_random: bool

    def out(self) -> Estimate:
        h = self._h * Estimate.exactly(self.gates)
        return self._route(self._product(h.rounded(1, self.fmt), Estimate.exactly(self.w2.T)), roundings=2)

    def dx(self) -> Estimate:
        return self._route(self._product(self._dz, Estimate.exactly(self.w1)), roundings=1)

    def dw1(self) -> Estimate:
        return self._over_routes(self._dz, Estimate.exactly(self.x))

    def dw2(self) -> Estimate:
        return self._over_routes(self._dy, self._h.rounded(1, self.fmt))

    def dgates(self) -> Estimate:
        """A kernel may take the dot product of grad and y, or that of h and grad @ W2."""
        grad = Estimate.exactly(self.grad)
        y = self._product(Estimate.exactly(self._h.value), Estimate.exactly(self.w2.T))
        by_y = self._row_sums(grad * y.rounded(2, self.fmt))
        by_h = self._row_sums(self._h * self._product(grad, Estimate.exactly(self.w2)).rounded(2, self.fmt))
        return self._narrowed(by_h.widened(by_y.radius, by_y.drift, by_y.noise)).rounded(1, self.fmt)

    def _slopes(self) -> tuple[Estimate, Estimate]:
        # A derivative that is made from a rounded sigmoid cancels.
        return slopes(self.activation, *self._z, FUNCTION_ERROR + self._extra * self.fmt.unit_roundoff)

    @cached_property
    def _z(self) -> tuple[Estimate, Estimate]:
        z = self._narrowed(self._product(Estimate.exactly(self.x), Estimate.exactly(self.w1.T)))
        z, size = z.rounded(1 + self._extra, self.fmt), self.w2.shape[1]
        return z.columns(slice(size)), z.columns(slice(size, None))

    @cached_property
    def _h(self) -> Estimate:
        """Its last rounding is left to where it is gated."""
        return activated(self.activation, *self._z).rounded(_ROUNDINGS_OF_H - 1 + self._extra, self.fmt)

    @cached_property
    def _dy(self) -> Estimate:
        return Estimate.exactly(self.gates * self.grad).rounded(1, self.fmt)

    @cached_property
    def _dz(self) -> Estimate:
        dh = self._narrowed(self._product(self._dy, Estimate.exactly(self.w2))).rounded(1, self.fmt)
        dz = Estimate.joined([dh * slope for slope in self._slopes()], axis=1)
        return dz.rounded(_ROUNDINGS_OF_DZ + self._extra, self.fmt)

    @property
    def _extra(self) -> int:
        return self.numerics.extra_roundings

    @cached_property
    def _gate_errors(self) -> Tensor:
        """Relative. A rounded gate is one error for all of its route's elements."""
        return ((round_to(self.gates, self.fmt) - self.gates) / self.gates).nan_to_num(0)

    def _route(self, row: Estimate, roundings: int) -> Estimate:
        return row.maybe_shifted(self._gate_errors * row.value).rounded(roundings, self.fmt)

    def _over_routes(self, gated: Estimate, other: Estimate) -> Estimate:
        total = self._product(gated.transposed(), other)
        if self.numerics.accumulates_in_output:
            sums = Sums.of_product(gated.value.T, other.value, self.x.new_zeros(1))
            total = with_narrow_roundings(total, sums, declared_roundings(sums, self.numerics), self.fmt)
        return self._narrowed(total.maybe_shifted((self._gate_errors * gated.value).T @ other.value))

    def _narrowed(self, estimate: Estimate) -> Estimate:
        return estimate.likely() if self.is_random else estimate

    def _product(self, left: Estimate, right: Estimate) -> Estimate:
        """The other factor's signs are unrelated to a factor's errors, so even systematic ones add as squares."""
        sums = replace(
            Sums.of_product(left.largest, right.largest, self.x.new_zeros(1)), value=left.value @ right.value
        )
        total = summed_in_fp32(sums, self.numerics.accumulator, terms_are_adjacent=False)
        if self.numerics.tf32 and self.fmt == FP32:
            total = with_tf32(total, sums, cut_operands=2)

        def in_squares(of_left: Tensor, of_right: Tensor) -> Tensor:
            squares = of_left**2 @ right.value**2
            return squares + left.value**2 @ of_right**2 if of_right.any() else squares

        drift, noise = in_squares(left.drift, right.drift), in_squares(left.noise, right.noise)
        bound = (sums.magnitude - left.value.abs() @ right.value.abs()).clamp(min=0)
        return total.widened(bound, drift.sqrt(), (drift + noise).sqrt())

    def _row_sums(self, terms: Estimate) -> Estimate:
        def summed(parts: Tensor) -> Tensor:
            return parts.sum(1, keepdim=True)

        sums = Sums.of_rows(terms.value, self.x.new_zeros(1))
        drift, noise = summed(terms.drift**2), summed(terms.noise**2)
        total = summed_in_fp32(sums, self.numerics.accumulator, terms_are_adjacent=True)
        total = total.widened(summed(terms.radius), drift.sqrt(), (drift + noise).sqrt())
        if not self.numerics.accumulates_in_output:
            return total
        additions, unit = terms.value.shape[1] / LEAST_PARTIAL_SUM + 1, self.fmt.unit_roundoff
        noise = (additions / 3) ** 0.5 * unit * sums.likely_partial_sum()
        return total.widened(2 * additions * unit * sums.magnitude, torch.zeros_like(noise), noise)
