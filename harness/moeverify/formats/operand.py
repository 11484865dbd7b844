"""An operand's tensors, together with what its format can do with them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pkgutil import resolve_name
from typing import Literal, Self

import torch
from torch import Tensor

from moeverify.cases.case import Slot
from moeverify.cases.draws import Draws
from moeverify.formats import Format, format_named
from moeverify.memory import as_bits
from moeverify.outcome import Cause
from moeverify_references.formats import power_of_two

FLOAT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EVERYTHING = slice(None)

# The field that holds each of a format's parts.
_FIELDS = {"": "values", "_scale": "scales", "_zero": "zero_points", "_global_scale": "global_scale"}


@dataclass(frozen=True)
class Recipe:
    """What an op wants an operand to hold, whatever its format.

    The elements are all "ones"; or "whole" multiples of 2**exponent, up to `most` of it; or about that large, and
    "bell" shaped or "positive"; or "any" code at all, each row keeping to a few binades so that small codes count too.
    """

    elements: Literal["ones", "whole", "bell", "positive", "any"]
    exponent: int = 0
    most: int = 0
    # Each scale, or each row of a format without scales, is times a power of two whose exponent lies in this range.
    spread: tuple[int, int] = (0, 0)
    # Whether the scales use every bit that they have.
    has_odd_scales: bool = False
    # The elements that are not zero, if not all.
    kept: Tensor | None = None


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
    slot: Slot
    values: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None
    # If blocks of its rows share scales in sorted order, each row's place in that order.
    places: Tensor | None = None

    @staticmethod
    def of(slot: Slot, tensors: Mapping[str, Tensor], places: Tensor | None = None) -> "Operand":
        parts = {_FIELDS[suffix]: tensors[slot.name + suffix] for suffix in format_named(slot.format).parts}
        return operand_type(slot.format)(slot, **parts, places=places)

    # What each format gives.

    @classmethod
    def draw(cls, slot: Slot, recipe: Recipe, draws: Draws, fp8: torch.dtype) -> Self:
        """Stored ids rest on every draw here, so none may change."""
        raise NotImplementedError(f"no op draws {slot.format} by a recipe")

    @abstractmethod
    def dequantize(self, values: Tensor, *per_block: Tensor) -> Tensor:
        """As float64. `values` is a matrix that begins with a block, and each further part has a row for each row."""

    @abstractmethod
    def times(self, factors: Tensor) -> Self:
        """Exactly. `factors` has one power of two, or a column with one for each row if the rows stand alone."""

    def misreadings(self) -> Iterator[Misreading]:
        """The format's typical faults."""
        return iter(())

    # What follows from that.

    @property
    def format(self) -> Format:
        return format_named(self.slot.format)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By the names under which a kernel gets them."""
        return {self.slot.name + suffix: getattr(self, _FIELDS[suffix]) for suffix in self.format.parts}

    @property
    def by_row(self) -> dict[str, Tensor]:
        """Those that have a row for each of its rows."""
        return {name: self.tensors[name] for name in self.slot.names_by_row}

    def decode(self, rows: Tensor | slice = EVERYTHING, columns: slice = EVERYTHING) -> Tensor:
        """Some of it as a float64 matrix, with all axes but the last counted as one. The padding is left out."""
        first, end, _ = columns.indices(self.slot.used_width)
        width, packing = self.format.block[1], self.format.packing
        start = first - first % (width or packing)
        values = as_bits(self.values)[..., start // packing : math.ceil(end / packing)].flatten(0, -2)[rows]
        blocks = slice(start // width, math.ceil(end / width)) if width else EVERYTHING
        parts = [
            self._for_rows(part[..., blocks], self.format.block[0], rows)
            for part in (self.scales, self.zero_points)
            if part is not None
        ]
        if self.global_scale is not None:
            parts.append(self._for_rows(self.global_scale[:, None, None], None, rows))
        return self.dequantize(values.view(self.values.dtype), *parts)[:, first - start : end - start]

    def of_expert(self, expert: int) -> Self:
        parts = {_FIELDS[suffix]: getattr(self, _FIELDS[suffix]) for suffix in self.format.parts}
        return replace(
            self, **{name: part[expert] if part.dim() > 1 else part[expert, None] for name, part in parts.items()}
        )

    def gathered(self, rows: Tensor) -> dict[str, Tensor]:
        """The tensors of a matrix made of these rows, each with scales of its own."""
        values, *scales = self.tensors.items()
        own = {name: self._for_rows(part, self.format.block[0], rows) for name, part in scales}
        return {values[0]: as_bits(self.values)[rows].view(self.values.dtype), **own}

    def with_scales_for(self, places: Tensor, height: int, draws: Draws) -> Self:
        """With a row of scales for each block of `height` sorted rows. Neighbours differ by a power of two."""
        assert self.scales is not None
        blocks = torch.arange(self.format.shapes((height, 1))[1][0], device=draws.device)
        repeated = as_bits(self.scales)[blocks % max(1, len(self.scales))].view(self.scales.dtype)
        factors = power_of_two(draws.integers(f"{self.slot.name} sorted blocks", 0, 2, *repeated.shape))
        return replace(self, scales=repeated, places=places).times(factors)

    def cut(self, kept: int) -> Self:
        """With zeros for all but the first elements of each row."""
        bits = as_bits(self.values).clone()
        bits[..., kept // self.format.packing :] = 0
        return replace(self, values=bits.view(self.values.dtype))

    def padding_masks(self) -> dict[str, Tensor]:
        """For each tensor that may have padding, which of its columns hold nothing else."""
        block = self.format.block[1] or self.slot.shape[-1]
        widths = {name: self.format.packing if name == self.slot.name else block for name in self.tensors}
        return {
            name: torch.arange(tensor.shape[-1], device=tensor.device) * widths[name] >= self.slot.used_width
            for name, tensor in self.tensors.items()
            if tensor is not self.global_scale
        }

    def quantum(self) -> Tensor:
        """For each row of an expert's weights, a power of two that divides it in every expert."""
        experts = (self.of_expert(expert).decode() for expert in range(len(self.values)))
        return torch.stack([lowest_bits(matrix).amin(1) for matrix in experts]).amin(0)

    def _for_rows(self, part: Tensor, height: int | None, rows: Tensor | slice) -> Tensor:
        """From a row for each block of `height` rows, one for each of these."""
        index = rows
        if self.places is not None:
            index = self.places[rows] // (height or 1)
        # A hypothesis may give each row scales of its own.
        elif part.shape[:-1] != self.values.shape[:-1]:
            flat = torch.arange(self.values.shape[:-1].numel(), device=part.device)[rows]
            matrix, row = flat // self.values.shape[-2], flat % self.values.shape[-2]
            index = (matrix if part.shape[:-2].numel() > 1 else 0) * part.shape[-2] + row // (height or 1 << 62)
        return as_bits(part).flatten(0, -2)[index].view(part.dtype)


class FloatOperand(Operand):
    """A hypothesis may put values of a wider dtype in it."""

    @classmethod
    def draw(cls, slot: Slot, recipe: Recipe, draws: Draws, fp8: torch.dtype) -> Self:
        dtype = FLOAT_DTYPES[slot.format]
        if recipe.elements == "ones":
            values = torch.ones(slot.shape, dtype=dtype, device=draws.device)
        elif recipe.elements == "whole":
            values = draws.nonzero("values", recipe.most, *slot.shape).to(dtype)
        else:
            values = draws.bell("values", *slot.shape, dtype=dtype)
        if recipe.elements == "positive":
            values.abs_()
        if recipe.kept is not None:
            values.masked_fill_(~recipe.kept, 0)
        exponents = draws.integers("exponents", *recipe.spread, *slot.shape[:-1], 1) + recipe.exponent
        return cls(slot, values.mul_(power_of_two(exponents).to(dtype)))

    def dequantize(self, values: Tensor, *per_block: Tensor) -> Tensor:
        return values.double()

    def times(self, factors: Tensor) -> Self:
        """The factors may be negative."""
        scaled = self.values * factors.abs().to(self.values.dtype)
        return replace(self, values=torch.where(factors < 0, -scaled, scaled))


def float_format_of(dtype: torch.dtype) -> str:
    return next(name for name in FLOAT_DTYPES if FLOAT_DTYPES[name] == dtype)


def torch_dtypes(names: Sequence[str]) -> tuple[torch.dtype, ...]:
    return tuple(getattr(torch, name) for name in names)


def values_dtype(fmt: Format, fp8: torch.dtype) -> torch.dtype:
    """Of a format that has both flavours of FP8, this one."""
    dtypes = torch_dtypes(fmt.dtypes)
    return fp8 if fp8 in dtypes else dtypes[0]


def lowest_bits(values: Tensor) -> Tensor:
    """The largest power of two that divides each float64 value. For zero, one above any that divides an fp32."""
    fraction, _ = torch.frexp(values.nan_to_num(0, 0, 0))
    significand = (fraction * 2.0**53).long()
    odd_part = significand // (significand & -significand).clamp(min=1)
    return torch.where(odd_part == 0, 2.0**128, values / odd_part)


@cache
def operand_type(format_name: str) -> type[Operand]:
    found: type[Operand] = resolve_name(format_named(format_name).operand_type)
    return found
