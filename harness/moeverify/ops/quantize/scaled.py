"""Judging a quantiser whose scales need not be powers of two. Its elements are judged under its own scales."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from moeverify.formats.amax_quantizer import AmaxQuantizer
from moeverify.memory import as_bits
from moeverify.oracle.allowed import allowed_in_words
from moeverify.oracle.expectation import rows_per_piece
from moeverify_references import E2M1, E4M3FN, encode
from moeverify_references.formats import unpack_nibbles

# What is wrong, how many, and the first in words.
Difference = tuple[str, int, str]


@dataclass(frozen=True)
class ScaledQuantization:
    x: Tensor
    quantizer: AmaxQuantizer
    # How many rows share a scale. None stands for all.
    height: int | None

    def reference(self) -> tuple[Tensor, Tensor]:
        quantizer = self.quantizer
        scales = quantizer.scale_for(self._maxima)
        slabs = (
            quantizer.saturating().rounded((x / self._of(rows, scales)).nan_to_num(0, 0, 0))
            for rows, x in self._slabs()
        )
        values = torch.cat([quantizer.as_stored(slab) for slab in slabs])
        if quantizer.global_scale is None:
            return values, scales.float()
        return values, encode(scales / quantizer.global_scale, E4M3FN).view(torch.float8_e4m3fn)

    def differences(self, returned: Sequence[Tensor]) -> Iterator[Difference]:
        quantizer, amax = self.quantizer, self._maxima
        scales, (least, most) = returned[1].double() * (quantizer.global_scale or 1), quantizer.scale_range(amax, amax)
        is_free = quantizer.is_free(least, amax)
        is_right = torch.where(is_free, scales.isfinite(), (scales >= least) & (scales <= most))
        for count, row, column in first_wrong(~is_right):
            got, low, high, size = (float(tensor[row, column]) for tensor in (scales, least, most, amax))
            allowed = "any that is finite" if is_free[row, column] else allowed_in_words(low, high)
            place = f"scale [{row}, {column}], whose block's maximum is {size:.9g}"
            yield "scales", count, f"{place}: got {got:.9g}, allowed {allowed}"
        for rows, x in self._slabs():
            yield from self._wrong_elements(rows, x, as_bits(returned[0])[rows], scales, is_free)

    def _wrong_elements(
        self, rows: Tensor, x: Tensor, codes: Tensor, scales: Tensor, is_free: Tensor
    ) -> Iterator[Difference]:
        quantizer, scale = self.quantizer, self._of(rows, scales)
        elements = quantizer.elements(unpack_nibbles(codes) if quantizer.fmt == E2M1 else codes)
        low, high = quantizer.element_range(x, x, scale, scale)
        # Under a scale of zero any finite element will do, and under a free one only a zero must stay what it is.
        is_open = (self._of(rows, is_free) & (x != 0)) | (scale == 0)
        is_right = torch.where(is_open, elements.isfinite(), (elements >= low) & (elements <= high))
        for count, row, column in first_wrong(~is_right):
            value, own, got, *ends = (float(tensor[row, column]) for tensor in (x, scale, elements, low, high))
            place = f"token {int(rows[row])}, column {column}, where x is {value:.9g} and its scale {own:.9g}"
            yield "element codes", count, f"{place}: got {got:g}, allowed {allowed_in_words(*ends)}"

    @cached_property
    def _maxima(self) -> Tensor:
        by_row = torch.cat([self.quantizer.maxima(x.abs()) for _, x in self._slabs()])
        height = self.height or max(1, len(by_row))
        blocks = math.ceil(len(by_row) / height) if self.height else 1
        padded = torch.nn.functional.pad(by_row, (0, 0, 0, blocks * height - len(by_row)))
        return torch.unflatten(padded, 0, (blocks, height)).amax(1)

    def _slabs(self) -> Iterator[tuple[Tensor, Tensor]]:
        step, rows = rows_per_piece(self.x.shape[1]), torch.arange(len(self.x), device=self.x.device)
        return ((some, x.double()) for some, x in zip(rows.split(step), self.x.split(step), strict=True))

    def _of(self, rows: Tensor, per_block: Tensor) -> Tensor:
        return self.quantizer.per_element(per_block[rows // (self.height or max(1, len(self.x)))])


def first_wrong(wrong: Tensor) -> Iterator[tuple[int, int, int]]:
    """(how many, the row and the column of the first), if there are any."""
    if count := int(wrong.sum()):
        yield count, *divmod(int(wrong.byte().argmax()), wrong.shape[1])
