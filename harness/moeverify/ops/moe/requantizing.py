"""An estimate of stage 1's output, carried through its quantisation to MXFP8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.verdict.allowed import Storing
from moeverify.verdict.estimate import Estimate
from moeverify_references import decode_e8m0, encode
from moeverify_references.formats import BF16, FP32, FloatFormat, round_to, spacing
from moeverify_references.mx import BLOCK, in_blocks

# A sub-Gaussian error passes so many deviations with a chance below 10**-10.
_LIKELY_DEVIATIONS = 7


@dataclass(frozen=True)
class Requantized:
    """The reference's codes and scales, and how far from their values a permitted path may and is likely to land."""

    codes: Tensor
    scales: Tensor
    reach: Tensor
    likely_reach: Tensor


def requantized(h: Estimate, fmt: FloatFormat, storing: Storing) -> Requantized:
    scales = storing.scales(in_blocks(h.value).abs().amax(-1), fmt)
    scale = _per_element(decode_e8m0(scales))
    value = _stored(h.value, scale, fmt, storing)
    likely = h.drift + _LIKELY_DEVIATIONS * h.noise
    intervals = ((h.low, h.high), (h.low.maximum(h.value - likely), h.high.minimum(h.value + likely)))
    ends = (_carried(low, high, fmt, storing) for low, high in intervals)
    reach, likely_reach = (torch.maximum(value - low, high - value) for low, high in ends)
    return Requantized(encode(value / scale, fmt), scales, reach, likely_reach)


def _carried(low: Tensor, high: Tensor, fmt: FloatFormat, storing: Storing) -> tuple[Tensor, Tensor]:
    """The hull of what any values in the intervals decode to. Rounding never decreases, so the ends decide."""
    low, high = low.minimum(round_to(low, BF16)), high.maximum(round_to(high, BF16))
    # A subnormal fp32 result may be flushed to zero, or keep only a few bits.
    flushed = FP32.least_normal * ((torch.maximum(low, -high) < FP32.least_normal) & ((low != 0) | (high != 0)))
    low, high = low - flushed, high + flushed
    least, largest = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
    least_amax, most_amax = in_blocks(least).amax(-1), in_blocks(largest).amax(-1)
    least_code, most_code = storing.scales(least_amax, fmt), storing.scales(most_amax, fmt)
    fine, coarse = (_per_element(decode_e8m0(code)) for code in (least_code, most_code))
    lowest = torch.minimum(_stored(low, fine, fmt, storing), _stored(low, coarse, fmt, storing))
    highest = torch.maximum(_stored(high, fine, fmt, storing), _stored(high, coarse, fmt, storing))
    # With a third scale between them, or with a quotient so small that any scale will do, only closeness is known.
    is_free = (most_code - least_code > 1) | (least_amax < fmt.largest * FP32.least_normal)
    is_loose = _per_element(is_free & (most_amax > 0))
    closeness = spacing(largest / coarse, fmt) / 2 * coarse
    return torch.where(is_loose, low - closeness, lowest), torch.where(is_loose, high + closeness, highest)


def _stored(values: Tensor, scale: Tensor, fmt: FloatFormat, storing: Storing) -> Tensor:
    return storing.rounding(values / scale, fmt).clamp(-fmt.largest, fmt.largest) * scale


def _per_element(per_block: Tensor) -> Tensor:
    return per_block.repeat_interleave(BLOCK, dim=-1)
