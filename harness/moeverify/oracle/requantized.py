"""An interval carried through a quantisation with block scales.

The scale depends on the block's largest magnitude, which is known only to an interval, so several may be right. No rule
gives a smaller scale for a larger maximum, and rounding never decreases, so in both steps the ends decide.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.formats.amax_quantizer import AmaxQuantizer
from moeverify.formats.quantizer import Quantizer
from moeverify.oracle.estimate import Estimate
from moeverify_references import decode_e8m0
from moeverify_references.formats import BF16, FP32, round_to, spacing

# A block whose scale would be subnormal may be lost whole. No element of such a block is larger than this.
_MOST_FLUSHED = 2.0**-108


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


class AmaxRequantized:
    """The same under scales that are any number. `least` and `most` are scales, which are free to be 0 or huge."""

    def __init__(self, low: Tensor, high: Tensor, quantizer: AmaxQuantizer) -> None:
        self.low, self.high, self.quantizer = low, high, quantizer
        most_amax = quantizer.maxima(torch.maximum(-low, high))
        self.least, self.most = quantizer.scale_range(
            quantizer.maxima(torch.maximum(low, -high).clamp(min=0)), most_amax
        )
        self.is_free = quantizer.is_free(self.least, most_amax)

    def closeness(self) -> Tensor:
        """The most that storing under any permitted scale moves an element that does not saturate."""
        fmt, largest = self.quantizer.fmt, torch.maximum(-self.low, self.high)
        scale = self.quantizer.per_element(self.most)
        return torch.maximum(largest, scale * fmt.least_normal) * fmt.unit_roundoff * (1 + 2.0**-10) * (largest > 0)

    def hull(self) -> tuple[Tensor, Tensor]:
        quantizer = self.quantizer
        least, most, is_free = map(quantizer.per_element, (self.least, self.most, self.is_free))
        low, high = quantizer.element_range(self.low, self.high, least, most)
        low, high = low * torch.where(low < 0, most, least), high * torch.where(high > 0, most, least)
        # Those ends pair one scale's element with another scale, so closeness is the tighter if they differ much.
        reach, largest = self.closeness(), quantizer.fmt.largest * least
        near_low, near_high = self.low.minimum(largest) - reach, self.high.maximum(-largest) + reach
        flushed = _MOST_FLUSHED * (reach > 0)
        return (
            torch.where(is_free, self.low - reach - flushed, torch.maximum(low, near_low)),
            torch.where(is_free, self.high + reach + flushed, torch.minimum(high, near_high)),
        )


@dataclass(frozen=True)
class Doubt:
    """How far from the reference's values a permitted path may land, and is likely to."""

    reach: Tensor
    likely_reach: Tensor


def requantized(h: Estimate, quantizer: Quantizer) -> tuple[Tensor, Tensor | None, Doubt]:
    """(values, scales, doubt) of a result that the next product reads.

    It may be rounded to bf16 before it is quantised, and it saturates. One without scales is rounded or not at all.
    """
    quantizer = quantizer.saturating()
    values, scales, decoded = quantizer.nearest(h.value)
    narrow = BF16 if quantizer.block else quantizer.fmt

    def reach(low: Tensor, high: Tensor) -> Tensor:
        low, high = low.minimum(round_to(low, narrow)), high.maximum(round_to(high, narrow))
        # A subnormal fp32 result may be flushed to zero, or keep only a few bits.
        flushed = FP32.least_normal * ((torch.maximum(low, -high) < FP32.least_normal) & ((low != 0) | (high != 0)))
        low, high = low - flushed, high + flushed
        if isinstance(quantizer, AmaxQuantizer):
            low, high = AmaxRequantized(low, high, quantizer).hull()
        elif quantizer.block:
            low, high = Requantized(low, high, quantizer).hull()
        return torch.maximum(decoded - low, high - decoded)

    likely = h.likely()
    return values, scales, Doubt(reach(h.low, h.high), reach(likely.low, likely.high))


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
