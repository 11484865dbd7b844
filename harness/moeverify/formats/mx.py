"""Operands in the MX formats: FP8 or FP4 elements under scales that are powers of two."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from moeverify.formats import FORMATS, MX_BLOCK
from moeverify.formats.operand import EVERYTHING, Misreading, Operand, torch_dtypes
from moeverify.memory import as_bits
from moeverify.outcome import Cause
from moeverify_references import E2M1, decode, decode_e8m0, dequantize
from moeverify_references.formats import E4M3FNUZ, E8M0_BIAS, E8M0_NAN, FORMAT_OF_DTYPE, FloatFormat
from moeverify_references.route_out import GROUP, decode_route_out, split_route_out

SCALE_DTYPES = torch_dtypes(FORMATS["mxfp8"].scale_dtypes)


@dataclass(frozen=True)
class MxOperand(Operand):
    unit_scale = E8M0_BIAS

    scales: Tensor

    @property
    def element(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[self.values.dtype] if self.format.is_fp8 else E2M1

    def dequantize(self, values: Tensor, scales: Tensor) -> Tensor:
        return dequantize(values, scales, self.element)

    def times(self, factors: Tensor) -> Self:
        """The factors must be positive."""
        return replace(self, scales=(self.scales + torch.frexp(factors.float()).exponent - 1).byte())

    def quantum(self) -> Tensor:
        least_element = self.element.least_normal * 2.0**-self.element.mantissa_bits
        return decode_e8m0(self.scales[..., : self.slot.used_width // MX_BLOCK].amin((0, 2))) * least_element

    def misreadings(self) -> Iterator[Misreading]:
        yield from super().misreadings()
        if not self.format.is_fp8:
            return
        fmt, codes, is_fnuz = self.element, as_bits(self.values), self.element == E4M3FNUZ
        other = codes.view(torch.float8_e4m3fn if is_fnuz else torch.float8_e4m3fnuz)
        how = "doubled, as when FNUZ bytes are read as FN" if is_fnuz else "halved, as when FN bytes are read as FNUZ"
        # With the other flavour's NaN codes, and without them.
        for misread in (replace(self, values=other), replace(self, scales=self.scales + (1 if is_fnuz else -1))):
            yield Misreading(Cause.CONSTANT_FACTOR, f"the elements of {self.slot.name} are {how}", misread)
        special_values = {
            "subnormal elements are read as zero": (decode(codes, fmt).abs() < fmt.least_normal, 0),
            "the other FP8 flavour's NaN codes are read as NaN": (other.float().isnan(), fmt.nan_codes[0]),
            "scale code 0 is read as zero, not as 2**-127": ((self.scales == 0).repeat_interleave(MX_BLOCK, -1), 0),
        }
        for words, (affected, code) in special_values.items():
            if affected.any():
                misread = replace(self, values=codes.masked_fill(affected, code).view(self.values.dtype))
                yield Misreading(Cause.SPECIAL_VALUES, words, misread, keeps_quantum=True)
        if (is_nan := self.scales == E8M0_NAN).any():
            finite = replace(self, scales=self.scales.masked_fill(is_nan, 0))
            yield Misreading(Cause.SPECIAL_VALUES, "scale code 255 is not read as NaN", finite)


class RouteOutOperand(Operand):
    """Its one tensor has each row's codes and then its scales."""

    def decode(self, rows: Tensor | slice = EVERYTHING, columns: slice = EVERYTHING) -> Tensor:
        first, end, _ = columns.indices(self.slot.used_width)
        codes, scales = split_route_out(self.values)
        return self.dequantize(codes[rows, first:end], scales[rows, first // GROUP : end // GROUP])

    def dequantize(self, values: Tensor, scales: Tensor) -> Tensor:
        return decode_route_out(torch.cat((values, scales), 1))

    def times(self, factors: Tensor) -> Self:
        """The factors must be positive."""
        codes, scales = split_route_out(self.values)
        return replace(self, values=torch.cat((codes, (scales + torch.frexp(factors.float()).exponent - 1).byte()), 1))

    def misreadings(self) -> Iterator[Misreading]:
        codes, scales = split_route_out(self.values)
        group = torch.arange(scales.shape[1], device=scales.device)
        indices = {"one scale is read for each 32 elements": group // 4, "every fourth scale is used": group & -4}
        for words, index in indices.items():
            misread = replace(self, values=torch.cat((codes, scales[:, index]), 1))
            yield Misreading(Cause.WRONG_SCALES, f"{words}, though each {GROUP} have their own", misread)
