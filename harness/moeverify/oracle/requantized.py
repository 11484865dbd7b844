"""An interval carried through a quantisation with block scales.

The scale depends on the block's largest magnitude, which is known only to an interval, so several may be right. No rule
gives a smaller scale for a larger maximum, and rounding never decreases, so in both steps the ends decide.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.formats.quantizer import Quantizer
from moeverify.oracle.estimate import Estimate
from moeverify_references import decode_e8m0, encode
from moeverify_references.formats import BF16, FP32, round_to, spacing

# A sub-Gaussian error passes so many deviations with a chance below 10**-10.
_LIKELY_DEVIATIONS = 7


class Requantized:
    """`least` and `most` are, for each block, the scale codes of the least and the greatest permitted maximum."""

    def __init__(self, low: Tensor, high: Tensor, quantizer: Quantizer) -> None:
        self.low, self.high, self.quantizer = low, high, quantizer
        self._largest = torch.maximum(-low, high)
        least_amax = quantizer.maxima(torch.maximum(low, -high).clamp(min=0))
        most_amax = quantizer.maxima(self._largest)
        self.least, self.most = quantizer.scale_codes(least_amax), quantizer.scale_codes(most_amax)
        # Where the rule's quotient may be subnormal, kernels rightly differ in their scales.
        self.is_free = least_amax < quantizer.fmt.largest * FP32.least_normal
        self.is_zero = ~(most_amax > 0)

    def scale(self, codes: Tensor) -> Tensor:
        return self.quantizer.per_element(decode_e8m0(codes))

    def under(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        """What the two ends decode to, if they are stored under this scale."""
        return self.quantizer.rounded(self.low / scale) * scale, self.quantizer.rounded(self.high / scale) * scale

    def closeness(self, scale: Tensor) -> Tensor:
        """The most that storing under this scale, or under a finer one, moves an element."""
        return spacing(self._largest / scale, self.quantizer.fmt) / 2 * scale

    def hull(self) -> tuple[Tensor, Tensor]:
        """What any values in the interval may decode to, under any permitted scale."""
        coarse = self.scale(self.most)
        (fine_low, fine_high), (low, high) = self.under(self.scale(self.least)), self.under(coarse)
        # With a third scale between the two, or with any scale at all, only closeness is known.
        is_loose = self.quantizer.per_element(((self.most - self.least > 1) | self.is_free) & ~self.is_zero)
        closeness = self.closeness(coarse)
        return (
            torch.where(is_loose, self.low - closeness, torch.minimum(fine_low, low)),
            torch.where(is_loose, self.high + closeness, torch.maximum(fine_high, high)),
        )


@dataclass(frozen=True)
class UncertainCodes:
    """The reference's codes and scales, and how far from their values a permitted path may and is likely to land."""

    codes: Tensor
    scales: Tensor
    reach: Tensor
    likely_reach: Tensor


def requantized(h: Estimate, quantizer: Quantizer) -> UncertainCodes:
    """For a result that the next product reads. It may be rounded to bf16 first, and it saturates."""
    rounding = quantizer.rounding
    quantizer = replace(quantizer, rounding=lambda x, fmt: rounding(x, fmt).clamp(-fmt.largest, fmt.largest))
    scales = quantizer.scale_codes(quantizer.maxima(h.value.abs()))
    scale = quantizer.per_element(decode_e8m0(scales))
    stored = quantizer.rounded(h.value / scale)

    def reach(low: Tensor, high: Tensor) -> Tensor:
        low, high = low.minimum(round_to(low, BF16)), high.maximum(round_to(high, BF16))
        # A subnormal fp32 result may be flushed to zero, or keep only a few bits.
        flushed = FP32.least_normal * ((torch.maximum(low, -high) < FP32.least_normal) & ((low != 0) | (high != 0)))
        lowest, highest = Requantized(low - flushed, high + flushed, quantizer).hull()
        return torch.maximum(stored * scale - lowest, highest - stored * scale)

    likely = h.drift + _LIKELY_DEVIATIONS * h.noise
    likely_reach = reach(h.low.maximum(h.value - likely), h.high.minimum(h.value + likely))
    return UncertainCodes(encode(stored, quantizer.fmt), scales, reach(h.low, h.high), likely_reach)


def maybe_requantized(route: Estimate, quantizer: Quantizer) -> Estimate:
    """Allow one quantisation that cannot overflow, or none, for a value that is then added to others."""
    found, fmt = Requantized(route.low, route.high, quantizer), quantizer.fmt
    coarse, may_differ = found.scale(found.most), quantizer.per_element(found.least != found.most)
    # The scale changes only how subnormal elements round, and no finer grid rounds past a point of the coarsest.
    step = fmt.least_normal * 2.0**-fmt.mantissa_bits * coarse

    def stored(values: Tensor, outward: int) -> Tensor:
        depends_on_scale = may_differ & (values.abs() < fmt.least_normal * coarse)
        on_the_grid = outward * (outward * values / step).ceil() * step
        return torch.where(depends_on_scale, on_the_grid, quantizer.rounded(values / coarse) * coarse)

    error = torch.maximum(*((stored(route.value, outward) - route.value).abs() for outward in (-1, 1)))
    return route.maybe_stored(stored(route.low, -1), stored(route.high, 1), error)
