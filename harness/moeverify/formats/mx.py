"""Operands in the MX formats: FP8 or FP4 elements under scales that are powers of two."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from moeverify.cases.case import Slot
from moeverify.cases.draws import Draws
from moeverify.formats import MX_BLOCK, format_named
from moeverify.formats.operand import EVERYTHING, Misreading, Operand, Recipe, torch_dtypes
from moeverify.formats.quantized import QuantizedOperand
from moeverify.memory import as_bits
from moeverify.outcome import Cause
from moeverify_references import E2M1, decode, decode_e8m0, dequantize
from moeverify_references.formats import E8M0_BIAS, E8M0_NAN, FORMAT_OF_DTYPE, FloatFormat
from moeverify_references.route_out import GROUP, decode_route_out, split_route_out

SCALE_DTYPES = torch_dtypes(format_named("mxfp8").scale_dtypes)


class MxOperand(QuantizedOperand):
    @classmethod
    def with_scales(
        cls, slot: Slot, values: Tensor, factors: Tensor, exponent: int, recipe: Recipe, draws: Draws
    ) -> Self:
        return cls(slot, values, (torch.frexp(factors * 1.375).exponent - 1 + exponent + E8M0_BIAS).byte())

    @property
    def unit_scales(self) -> Tensor:
        return torch.full_like(self.scales, E8M0_BIAS)

    @property
    def element(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[self.values.dtype] if self.format.is_fp8 else E2M1

    def dequantize(self, values: Tensor, *per_block: Tensor) -> Tensor:
        if self.format.is_summed_down:
            return decode(values, self.element) * decode_e8m0(per_block[0])
        return dequantize(values, per_block[0], self.element)

    def times(self, factors: Tensor) -> Self:
        return replace(self, scales=(self.scales + torch.frexp(factors.float()).exponent - 1).byte())

    def quantum(self) -> Tensor:
        least_element = self.element.least_normal * 2.0**-self.element.mantissa_bits
        return decode_e8m0(self.scales[..., : self.slot.used_width // MX_BLOCK].amin((0, 2))) * least_element

    def misreadings(self) -> Iterator[Misreading]:
        yield from super().misreadings()
        if not self.format.is_fp8 or self.format.is_summed_down:
            return
        if (is_least := self.scales == 0).any():
            codes = as_bits(self.values).masked_fill(is_least.repeat_interleave(MX_BLOCK, -1), 0)
            words, flushed = "scale code 0 is read as zero, not as 2**-127", codes.view(self.values.dtype)
            yield Misreading(Cause.SPECIAL_VALUES, words, replace(self, values=flushed), keeps_quantum=True)
        if (is_nan := self.scales == E8M0_NAN).any():
            finite = replace(self, scales=self.scales.masked_fill(is_nan, 0))
            yield Misreading(Cause.SPECIAL_VALUES, "scale code 255 is not read as NaN", finite)


class RouteOutOperand(Operand):
    """Its one tensor has each row's codes and then its scales."""

    def decode(self, rows: Tensor | slice = EVERYTHING, columns: slice = EVERYTHING) -> Tensor:
        first, end, _ = columns.indices(self.slot.used_width)
        codes, scales = split_route_out(self.values)
        return self.dequantize(codes[rows, first:end], scales[rows, first // GROUP : end // GROUP])

    def dequantize(self, values: Tensor, *per_block: Tensor) -> Tensor:
        return decode_route_out(torch.cat((values, *per_block), 1))

    def times(self, factors: Tensor) -> Self:
        codes, scales = split_route_out(self.values)
        return replace(self, values=torch.cat((codes, (scales + torch.frexp(factors.float()).exponent - 1).byte()), 1))

    def misreadings(self) -> Iterator[Misreading]:
        codes, scales = split_route_out(self.values)
        group = torch.arange(scales.shape[1], device=scales.device)
        indices = {"one scale is read for each 32 elements": group // 4, "every fourth scale is used": group & -4}
        for words, index in indices.items():
            misread = replace(self, values=torch.cat((codes, scales[:, index]), 1))
            yield Misreading(Cause.WRONG_SCALES, f"{words}, though each {GROUP} have their own", misread)
