"""How a matrix instruction rounds the sum of its products.

gfx942 follows the model that MMA-Sim publishes (arXiv 2511.10909). None is published for gfx950 and gfx1250, so there
the sum is *assumed* to be made in float64 and rounded once. A real chip is unlikely to be as accurate as that.

Operands are float64 arrays of [wave, row, depth], and sums are fp32 arrays of [wave, row of A, row of B].
"""

from dataclasses import dataclass

import numpy as np

from moeverify.simulator.floats import fused
from moeverify.simulator.waves import Array


class RoundedOnce:
    def prepared(self, values: Array, kind: str) -> Array:
        return values

    def accumulate(self, a: Array, b: Array, sums: Array) -> Array:
        total: Array = a @ b.transpose(0, 2, 1)
        total += sums
        return total.astype(np.float32)


class FusedChain(RoundedOnce):
    """With fp32 operands, gfx942 adds one product after the other."""

    def accumulate(self, a: Array, b: Array, sums: Array) -> Array:
        for k in range(a.shape[-1]):
            sums = fused(a[:, :, None, k], b[:, None, :, k], sums).astype(np.float32)
        return sums


# Denormals have the exponent of the least normal number.
_LEAST_EXPONENT = {"xf32": -126, "bf16": -126, "f16": -14, "fp8": -7, "bf8": -15}
_KEPT_BITS, _KEPT_BITS_OF_PRODUCTS_SUM = 24, 31
# In effect, the exponent of a zero.
_NONE = -500


@dataclass(frozen=True)
class _Terms:
    """As [group, part, wave, row, term]. A part is all of a group's terms or, for FP8, the even or the odd ones."""

    values: Array
    # 16 to the power of each exponent, and of minus the place of each lowest set bit; 0 for a zero. Summed by a matrix
    # product, fewer than 16 such powers give away the largest of them.
    highest: Array
    lowest: Array


@dataclass(frozen=True)
class Truncating:
    """gfx942 adds a group of products at once, in fixed point.

    It aligns them to the largest and truncates them. It then aligns their sum and the accumulator, rounds both down,
    and rounds the total to nearest.
    """

    group: int
    parts: int = 1

    def prepared(self, values: Array, kind: str) -> _Terms:
        waves, rows, _ = values.shape
        grouped = values.reshape(waves, rows, -1, self.group // self.parts, self.parts)
        values = np.ascontiguousarray(grouped.transpose(2, 4, 0, 1, 3))
        counts = np.isfinite(values) & (values != 0)
        fraction, exponent = np.frexp(np.where(counts, values, 0))
        whole = (fraction * 2**24).astype(np.int32)
        lowest_bit = np.frexp(whole & -whole)[1] + exponent - 25
        highest = np.ldexp(counts.astype(np.float64), 4 * np.maximum(exponent - 1, _LEAST_EXPONENT[kind]))
        return _Terms(values, highest, np.ldexp(counts.astype(np.float64), -4 * lowest_bit))

    def accumulate(self, a: _Terms, b: _Terms, sums: Array) -> Array:
        dots, exponents = _truncated_dots(a, b)
        for parts, part_exponents in zip(dots, exponents, strict=True):
            dot, exponent = parts[0], part_exponents[0]
            if self.parts > 1:
                exponent = part_exponents.max(axis=0)
                dot = _rounded(np.floor, parts, exponent - _KEPT_BITS).sum(axis=0)
            sums = self._added(dot, exponent, sums)
        return sums

    def _added(self, dot: Array, dot_exponent: Array, sums: Array) -> Array:
        own_exponent = np.where(sums == 0, _NONE, np.maximum(np.frexp(sums)[1] - 1, -126))
        exponent, earlier = np.maximum(dot_exponent, own_exponent), sums.astype(np.float64)
        kept = _rounded(np.floor, earlier, exponent - _KEPT_BITS)
        if self.parts > 1:
            kept = np.where((own_exponent < exponent - _KEPT_BITS - 1) & np.isfinite(earlier), 0, kept)
        total: Array = _rounded(np.floor, dot, exponent - _KEPT_BITS_OF_PRODUCTS_SUM) + kept
        return total.astype(np.float32)


def _truncated_dots(a: _Terms, b: _Terms) -> tuple[Array, Array]:
    """The sum of each part's truncated products, and the exponent of the largest."""
    dots = a.values @ b.values.swapaxes(-1, -2)
    exponents = _log16(a.highest @ b.highest.swapaxes(-1, -2))
    # Most sums lose no bit, and so are right already.
    inexact = np.nonzero(_log16(a.lowest @ b.lowest.swapaxes(-1, -2)) + exponents > _KEPT_BITS)
    *outer, row, column = inexact
    products = a.values[(*outer, row)] * b.values[(*outer, column)]
    dots[inexact] = _rounded(np.trunc, products, exponents[inexact][:, None] - _KEPT_BITS).sum(axis=1)
    return dots, exponents


def _log16(powers: Array) -> Array:
    """Rounded down. It is -256 for 0, which is below that of any product."""
    exponents: Array = ((powers.view(np.int64) >> 52).astype(np.int32) - 1023) >> 2
    return exponents


def _rounded(rounding: np.ufunc, values: Array, exponent: Array) -> Array:
    """To a multiple of 2 to the exponent."""
    unit = ((exponent.astype(np.int64) + 1023) << 52).view(np.float64)
    rounded: Array = rounding(values / unit) * unit
    return rounded


Rounding = RoundedOnce | Truncating


def rounding_of(chip: str, kind: str) -> Rounding:
    if chip != "gfx942" or kind == "i8":
        return RoundedOnce()
    if kind == "f32":
        return FusedChain()
    return Truncating(16, parts=2) if kind in ("fp8", "bf8") else Truncating(4 if kind == "xf32" else 8)
