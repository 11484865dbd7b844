"""Quantising under a scale that is a block's largest magnitude over the format's, and need be no power of two.

Kernels divide, or multiply by a reciprocal, in either step. So neither the scale nor an element that lies at a midpoint
has one right value, and each is known to an interval.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from moeverify.conventions import Conventions
from moeverify.formats import format_named
from moeverify.formats.operand import values_dtype
from moeverify.formats.quantizer import Quantizer
from moeverify.outcome import Cause
from moeverify_references import E2M1, E4M3FN, decode, decode_e8m0
from moeverify_references.formats import BF16, FORMAT_OF_DTYPE, INT8, round_to

AMAX_RULE = "the block's maximum"

# A GPU's division may be off by two units in the last place. This covers two of them, a reciprocal and a product.
_SLACK = 2.0**-21
# Below this a scale or its reciprocal leaves fp32's normal range, and kernels rightly differ.
_LEAST_SCALE = 2.0**-124


@dataclass(frozen=True, kw_only=True)
class AmaxQuantizer(Quantizer):
    """Under any rule but its own, the scale is that rule's power of two. Scales here are float64 values, not codes."""

    block: int
    rule: str = AMAX_RULE
    # Of a row, whose last block may be ragged.
    width: int
    # For NVFP4, whose stored scale is in E4M3 and relative to this.
    global_scale: float | None = None
    # If one scale serves a whole tensor, the least and the most that its largest magnitude may be.
    tensor_maximum: tuple[float, float] | None = None

    def maxima(self, magnitudes: Tensor) -> Tensor:
        return super().maxima(torch.nn.functional.pad(magnitudes, (0, -magnitudes.shape[-1] % self.block)))

    def per_element(self, per_block: Tensor) -> Tensor:
        return super().per_element(per_block)[..., : self.width]

    def scale_for(self, amax: Tensor) -> Tensor:
        """It never decreases."""
        if self.rule != AMAX_RULE:
            return decode_e8m0(self.scale_codes(amax))
        scale = self.maximum(amax) / (self.largest or self.fmt.largest)
        if self.global_scale is None:
            return scale
        return round_to(scale / self.global_scale, E4M3FN).clamp(max=E4M3FN.largest) * self.global_scale

    def scale_range(self, least_amax: Tensor, most_amax: Tensor) -> tuple[Tensor, Tensor]:
        if self.tensor_maximum:
            least_amax, most_amax = (torch.full_like(most_amax, end) for end in self.tensor_maximum)
        # A floor is divided no more exactly than any other maximum.
        below = replace(self, maximum=lambda amax: self.maximum(amax) * (1 - _SLACK))
        above = replace(self, maximum=lambda amax: self.maximum(amax) * (1 + _SLACK))
        return below.scale_for(least_amax), above.scale_for(most_amax)

    def is_free(self, least_scale: Tensor, most_amax: Tensor) -> Tensor:
        """The blocks for which any finite scale will do."""
        return ((least_scale < _LEAST_SCALE) & (self.global_scale is None)) | (most_amax == 0)

    def element_range(
        self, low: Tensor, high: Tensor, least_scale: Tensor, most_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The elements that values from `low` to `high` may become. All four have an entry for each."""

        def extreme(end: Tensor, outward: int) -> Tensor:
            quotient = (end / torch.where(end * outward > 0, least_scale, most_scale)).nan_to_num(0)
            largest = self.fmt.largest
            quotient = quotient.clamp(-2 * largest, 2 * largest)
            return self.rounded(quotient + outward * _SLACK * quotient.abs()).clamp(-largest, largest)

        return extreme(low, -1), extreme(high, 1)

    def nearest(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        amax = self.maxima(x.abs())
        scales = self.scale_for(torch.full_like(amax, self.tensor_maximum[1]) if self.tensor_maximum else amax).float()
        scale = self.per_element(scales.double())
        rounded = self.saturating().rounded((x / scale).nan_to_num(0, 0, 0))
        return self.as_stored(rounded), scales, rounded * scale

    def elements(self, values: Tensor) -> Tensor:
        return values.view(torch.int8).double() if self.fmt == INT8 else decode(values, self.fmt)

    def decoded(self, values: Tensor, scales: Tensor) -> Tensor:
        return self.elements(values) * self.per_element(scales.double())

    def faults(self) -> Iterator[tuple[Cause, str, Self]]:
        # No tie is told from its neighbours, and the sign of a zero is not judged.
        yield from (fault for fault in super().faults() if fault[0] is not Cause.TIES_AWAY)
        if self.fmt == INT8:
            yield Cause.SCALE_RULE, "scales are chosen for a largest value of 128, not 127", replace(self, largest=128)
        narrow = replace(self, maximum=lambda amax: _with_bf16_quotient(amax, self.largest or self.fmt.largest))
        yield Cause.NARROW_INTERMEDIATE, "the scale is rounded to bf16", narrow


def quantizer_for(name: str, fp8: torch.dtype, width: int, conventions: Conventions) -> Quantizer:
    """For rows of this width, in any format that an activation may be quantised to, or a plain one."""
    fmt = format_named(name)
    element = E2M1 if fmt.packing == 2 else FORMAT_OF_DTYPE[values_dtype(fmt, fp8)]
    if not fmt.is_quantized:
        return Quantizer(element, None)
    if not fmt.is_mx:
        return AmaxQuantizer(element, block=fmt.block[1] or width, width=width).under(conventions)
    return Quantizer(element, fmt.block[1]).under(conventions)


def _with_bf16_quotient(amax: Tensor, largest: float) -> Tensor:
    return round_to(amax / largest, BF16) * largest
