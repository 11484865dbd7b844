"""An operand's tensors, together with what its format can do with them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from moeverify.cases.case import Slot
from moeverify.cases.draws import Draws
from moeverify.formats import FORMATS, Format
from moeverify.memory import as_bits
from moeverify.outcome import Cause

FLOAT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EVERYTHING = slice(None)


@dataclass(frozen=True)
class Misreading:
    """A typical fault, as the operand that a kernel which has it computes on in effect."""

    cause: Cause
    words: str
    operand: "Operand"
    # Whether every value is still a multiple of the power of two that divided it.
    keeps_quantum: bool = False


@dataclass(frozen=True)
class Operand(ABC):
    """A format's subclass gives `dequantize` and `times`, and `encode` if a case may select it."""

    # The stored scale that means 1.
    unit_scale: ClassVar[float] = 1

    slot: Slot
    values: Tensor
    scales: Tensor | None = None

    @staticmethod
    def of(slot: Slot, tensors: Mapping[str, Tensor]) -> "Operand":
        return _operand_type(slot.format)(slot, *(tensors[name] for name in FORMATS[slot.format].names(slot.name)))

    @property
    def format(self) -> Format:
        return FORMATS[self.slot.format]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By the names under which a kernel gets them."""
        held = [self.values] if self.scales is None else [self.values, self.scales]
        return dict(zip(self.format.names(self.slot.name), held, strict=True))

    @abstractmethod
    def dequantize(self, values: Tensor, scales: Any) -> Tensor:
        """As float64. `values` is a matrix that begins with a block, and `scales` has a row for each of its rows."""

    @abstractmethod
    def times(self, factors: Tensor) -> Self:
        """Exactly. `factors` is a column with a signed power of two for each row, or one for all."""

    @classmethod
    def encode(cls, slot: Slot, matrix: Tensor, draws: Draws, is_exact: bool) -> Self:
        """The nearest to a float64 matrix, under scales that are as awkward as the format allows.

        With `is_exact`, each element must remain a multiple of any power of two that divides it. Scales that are
        powers of two see to that.
        """
        raise NotImplementedError(f"a case cannot select {slot.format}")

    def decode(self, rows: Tensor | slice = EVERYTHING, columns: slice = EVERYTHING) -> Tensor:
        """Some of it as a float64 matrix, with all axes but the last counted as one. The padding is left out."""
        first, end, _ = columns.indices(self.slot.used_width)
        (height, width), packing = self.format.block, self.format.packing
        start = first if self.scales is None else first - first % (width or end)
        values = as_bits(self.values)[..., start // packing : end // packing].flatten(0, -2)[rows]
        scales = self.scales
        if scales is not None:
            scales = scales[..., start // width : math.ceil(end / width)] if width else scales
            if height > 1:
                scales = scales.repeat_interleave(height, -2)[..., : self.values.shape[-2], :]
            scales = scales.flatten(0, -2)[rows]
        return self.dequantize(values.view(self.values.dtype), scales)[:, first - start :]

    def of_expert(self, expert: int) -> Self:
        return replace(self, values=self.values[expert], scales=None if self.scales is None else self.scales[expert])

    def encoded_as(self, slot: Slot, draws: Draws, is_exact: bool) -> "Operand":
        """In another slot's format. Weights go an expert at a time, to bound the memory."""
        kind, whole = _operand_type(slot.format), replace(self, slot=replace(self.slot, padding=0))
        if "expert" not in slot.axes:
            return kind.encode(slot, whole.decode(), draws.derived(slot.name), is_exact)
        experts = [
            kind.encode(slot, whole.of_expert(expert).decode(), draws.derived(slot.name, expert), is_exact).tensors
            for expert in range(len(self.values))
        ]
        return Operand.of(slot, {name: torch.stack([expert[name] for expert in experts]) for name in experts[0]})

    def cut(self, kept: int) -> Self:
        """With zeros for all but the first elements of each row."""
        bits = as_bits(self.values).clone()
        bits[..., kept // self.format.packing :] = 0
        return replace(self, values=bits.view(self.values.dtype))

    def padding_masks(self) -> dict[str, Tensor]:
        """For each tensor, which of its columns hold nothing but padding."""
        widths = (self.format.packing, self.format.block[1] or self.slot.shape[-1])
        return {
            name: torch.arange(tensor.shape[-1], device=tensor.device) * width >= self.slot.used_width
            for (name, tensor), width in zip(self.tensors.items(), widths, strict=False)
        }

    def quantum(self) -> Tensor:
        """For each row of an expert's weights, a power of two that divides it in every expert."""
        experts = (self.of_expert(expert).decode() for expert in range(len(self.values)))
        return torch.stack([lowest_bits(matrix).amin(1) for matrix in experts]).amin(0)

    def misreadings(self) -> Iterator[Misreading]:
        """The format's typical faults."""
        name = self.slot.name
        if self.format.packing == 2:
            swapped = replace(self, values=(self.values >> 4) | (self.values << 4))
            yield Misreading(Cause.SWAPPED_NIBBLES, f"the even element of {name} is in the high nibble", swapped)
        if self.scales is not None:
            for words, scales in self._misread_scales(self.scales):
                yield Misreading(Cause.WRONG_SCALES, f"the scales of {name} {words}", replace(self, scales=scales))

    def _misread_scales(self, scales: Tensor) -> Iterator[tuple[str, Tensor]]:
        row, column = (torch.arange(size, device=scales.device) for size in scales.shape[-2:])
        yield "are taken to be 1", torch.full_like(scales, self.unit_scale)
        if width := self.format.block[1]:
            yield f"all come from the first block of {width}", scales[..., column * 0]
            yield f"come from the next block of {width}", scales.roll(-1, -1)
            yield f"come from the block of {width} before", scales.roll(1, -1)
            yield f"change only with every second block of {width}", scales[..., column // 2 * 2]
            yield f"change only with every fourth block of {width}", scales[..., column // 4 * 4]
        yield "all come from the first row", scales[..., row * 0, :]
        yield "change only with every second row", scales[..., row // 2 * 2, :]
        yield "come from the next row", scales.roll(-1, -2)
        yield "come from the other half of their tile of 32 rows", scales[..., (row ^ 16) % len(row), :]


class FloatOperand(Operand):
    """A hypothesis may put values of a wider dtype in it."""

    def dequantize(self, values: Tensor, scales: None) -> Tensor:
        return values.double()

    def times(self, factors: Tensor) -> Self:
        scaled = self.values * factors.abs().to(self.values.dtype)
        return replace(self, values=torch.where(factors < 0, -scaled, scaled))


def float_format_of(dtype: torch.dtype) -> str:
    return next(name for name in FLOAT_DTYPES if FLOAT_DTYPES[name] == dtype)


def torch_dtypes(names: Sequence[str]) -> tuple[torch.dtype, ...]:
    return tuple(getattr(torch, name) for name in names)


def lowest_bits(values: Tensor) -> Tensor:
    """The largest power of two that divides each float64 value. For zero, one above any that divides an fp32."""
    fraction, _ = torch.frexp(values.nan_to_num(0, 0, 0))
    significand = (fraction * 2.0**53).long()
    odd_part = significand // (significand & -significand).clamp(min=1)
    return torch.where(odd_part == 0, 2.0**128, values / odd_part)


@cache
def _operand_type(format_name: str) -> type[Operand]:
    found: type[Operand] = resolve_name(FORMATS[format_name].operand_type)
    return found
