"""The stored values that an estimate allows, once the output's own rounding is applied."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.verdict.estimate import Estimate
from moeverify.verdict.output import Output
from moeverify_references import decode, decode_e8m0
from moeverify_references.formats import BF16, FP32, FloatFormat, round_to, spacing
from moeverify_references.mx import BLOCK, scale_codes
from moeverify_references.route_out import GROUP, route_scale_codes

_SUBNORMAL_ROUNDINGS = 4 * FP32.least_normal * FP32.unit_roundoff


@dataclass(frozen=True)
class Storing:
    """How an fp32 result becomes the output. Only a hypothesis departs from the defaults."""

    rounding: Callable[[Tensor, FloatFormat], Tensor] = round_to
    # None for the rule of the output's own form.
    scale_rule: Callable[[Tensor, FloatFormat], Tensor] | None = None

    def scales(self, amax: Tensor, fmt: FloatFormat, block: int = BLOCK) -> Tensor:
        if self.scale_rule is not None:
            return self.scale_rule(amax, fmt)
        return route_scale_codes(amax) if block == GROUP else scale_codes(amax, fmt)


BY_CONTRACT = Storing()


@dataclass(frozen=True)
class Comparison:
    """`actual` must lie in [low, high]. `rounding` is the most that the final rounding can have moved it."""

    estimate: Estimate
    actual: Tensor
    low: Tensor
    high: Tensor
    rounding: Tensor
    # For MXFP8, per element: the block's scale code, and the least and the most that the rule allows.
    scale_codes: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def right(self) -> Tensor:
        """Only true comparisons pass, so NaN fails unless the reference is NaN too."""
        actual = self.actual
        right = ((actual >= self.low) & (actual <= self.high)) | (self.estimate.value.isnan() & actual.isnan())
        if self.scale_codes is not None:
            code, least, most = self.scale_codes
            right &= (code >= least) & (code <= most)
        return right

    @property
    def error(self) -> Tensor:
        """0 where it is not finite."""
        return (self.actual - self.estimate.value).nan_to_num(0, 0, 0)

    @property
    def bound_share(self) -> Tensor:
        return (self.error.abs() / (self.estimate.radius + self.rounding)).nan_to_num(0, 0)


def compare(estimate: Estimate, part: Output, storing: Storing = BY_CONTRACT) -> Comparison:
    if part.scales is None:
        return compare_plain(estimate, part.values, part.format, storing)
    return compare_mx(estimate, part.values, part.scales, part.format, storing)


def compare_plain(estimate: Estimate, values: Tensor, fmt: FloatFormat, storing: Storing = BY_CONTRACT) -> Comparison:
    actual = values.double()
    estimate = _maybe_flushed(estimate)
    low, high = storing.rounding(estimate.low, fmt), storing.rounding(estimate.high, fmt)
    # By the spacing at zero, a wrong zero would outweigh every other error.
    size = torch.where(actual == 0, estimate.value, actual).nan_to_num(0, 0, 0)
    return Comparison(estimate, actual, low, high, spacing(size, fmt) / 2)


def compare_mx(
    estimate: Estimate, codes: Tensor, scales: Tensor, fmt: FloatFormat, storing: Storing = BY_CONTRACT
) -> Comparison:
    """The scale must be the rule's for some permitted block maximum, and the elements rounded under it."""
    estimate = _maybe_flushed(estimate.maybe_rounded(BF16))
    block = codes.shape[-1] // scales.shape[-1]
    least_amax, most_amax = (
        torch.unflatten(end, -1, (-1, block)).amax(-1) for end in (estimate.least, estimate.largest)
    )
    least_code, most_code = storing.scales(least_amax, fmt, block), storing.scales(most_amax, fmt, block)
    # Where the rule's quotient may be subnormal, kernels rightly differ: any finite scale will do if the
    # decoded values are as close as those under the rule's own.
    free = least_amax < fmt.largest * FP32.least_normal
    least_allowed, most_allowed = torch.where(free, 0, least_code), torch.where(free, 254, most_code)
    judged_scales = torch.where(free, most_code, scales.clamp(least_code, most_code))

    def per_element(per_block: Tensor) -> Tensor:
        return per_block.repeat_interleave(block, dim=-1)

    scale = per_element(decode_e8m0(judged_scales))
    actual = decode(codes, fmt) * per_element(decode_e8m0(scales))
    low, high = (storing.rounding(end / scale, fmt) * scale for end in (estimate.low, estimate.high))
    closeness = spacing(estimate.largest / scale, fmt) / 2 * scale
    free = per_element(free)
    return Comparison(
        estimate,
        actual,
        torch.where(free, estimate.low - closeness, low),
        torch.where(free, estimate.high + closeness, high),
        torch.where(free, closeness, spacing(actual.nan_to_num(0, 0, 0) / scale, fmt) / 2 * scale),
        (per_element(scales), per_element(least_allowed), per_element(most_allowed)),
    )


def _maybe_flushed(estimate: Estimate) -> Estimate:
    """A subnormal fp32 result may be flushed to zero, or keep only the few bits that it has."""
    tiny = (estimate.least < FP32.least_normal) & (estimate.largest > 0)
    return Estimate(
        estimate.value,
        torch.where(tiny, (estimate.low - _SUBNORMAL_ROUNDINGS).clamp(max=0), estimate.low),
        torch.where(tiny, (estimate.high + _SUBNORMAL_ROUNDINGS).clamp(min=0), estimate.high),
        estimate.drift + torch.where(tiny, estimate.value.abs().clamp(max=FP32.least_normal), 0.0),
        estimate.noise,
    )
