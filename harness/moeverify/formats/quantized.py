"""What all quantised operands share: an element is a code of 4 or 8 bits, and blocks of them have a scale."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from moeverify.cases.case import Slot
from moeverify.cases.draws import BELL_LEVELS, Draws
from moeverify.formats import Format, format_named
from moeverify.formats.operand import Misreading, Operand, Recipe, values_dtype
from moeverify.memory import as_bits
from moeverify.outcome import Cause
from moeverify_references import E2M1, decode
from moeverify_references.formats import FORMAT_OF_DTYPE, pack_nibbles, power_of_two

# For a recipe of "any" code, each row draws from so many that are next to each other in size.
_CODES_IN_A_ROW = 16
_FNUZ, _FN = torch.float8_e4m3fnuz, torch.float8_e4m3fn


@dataclass(frozen=True)
class QuantizedOperand(Operand):
    scales: Tensor

    @classmethod
    @abstractmethod
    def with_scales(
        cls, slot: Slot, values: Tensor, factors: Tensor, exponent: int, recipe: Recipe, draws: Draws
    ) -> Self:
        """Under the scales that are nearest to `factors` times 2**exponent. The factors are float64, and near 1."""

    @property
    @abstractmethod
    def unit_scales(self) -> Tensor:
        """Stored scales that all mean 1."""

    @classmethod
    def draw(cls, slot: Slot, recipe: Recipe, draws: Draws, fp8: torch.dtype) -> Self:
        fmt = format_named(slot.format)
        dtype = values_dtype(fmt, fp8)
        codes, unit = _draw_codes(slot, element_values(fmt, dtype), recipe, draws)
        if recipe.kept is not None:
            codes.masked_fill_(~recipe.kept, fmt.zero_code)
        blocks = fmt.shapes(slot.shape, "expert" in slot.axes)[1]
        factors = power_of_two(draws.integers("exponents", *recipe.spread, *blocks))
        if recipe.has_odd_scales:
            factors *= odd_factors(draws, "significands", *blocks)
        values = (pack_nibbles(codes) if fmt.packing == 2 else codes).view(dtype)
        return cls.with_scales(slot, values, factors, recipe.exponent - unit, recipe, draws)

    def misreadings(self) -> Iterator[Misreading]:
        name = self.slot.name
        if self.format.packing == 2:
            swapped = replace(self, values=(self.values >> 4) | (self.values << 4))
            yield Misreading(Cause.SWAPPED_NIBBLES, f"the even element of {name} is in the high nibble", swapped)
        for words, scales in (("are taken to be 1", self.unit_scales), *self.misplaced(self.scales)):
            yield Misreading(Cause.WRONG_SCALES, f"the scales of {name} {words}", replace(self, scales=scales))
        if self.format.is_fp8:
            yield from self._misread_fp8()

    def misplaced(self, per_block: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Ways to index a tensor that has an entry for each block."""
        bits, (height, width) = as_bits(per_block), self.format.block
        row, column = (torch.arange(size, device=bits.device) for size in bits.shape[-2:])
        rows, ways = "row" if height == 1 else f"block of {height} rows", {}
        columns = "column" if width == 1 else f"block of {width}"
        if width:
            ways[f"all come from the first {columns}"] = bits[..., column * 0]
            ways[f"come from the next {columns}"] = bits.roll(-1, -1)
            ways[f"come from the {columns} before"] = bits.roll(1, -1)
            ways[f"change only with every second {columns}"] = bits[..., column // 2 * 2]
            ways[f"change only with every fourth {columns}"] = bits[..., column // 4 * 4]
        if width and len(column) > 1 and self.slot.used_width % width:
            but_last = column.clamp(max=len(column) - 2)
            ways[f"are not advanced for a last block of fewer than {width}"] = bits[..., but_last]
        if height:
            ways[f"all come from the first {rows}"] = bits[..., row * 0, :]
            ways[f"change only with every second {rows}"] = bits[..., row // 2 * 2, :]
            ways[f"come from the next {rows}"] = bits.roll(-1, -2)
        if height and self.format.is_summed_down:
            ways[f"come from the {rows} before"] = bits.roll(1, -2)
            ways[f"change only with every fourth {rows}"] = bits[..., row // 4 * 4, :]
        if height == 1:
            ways["come from the other half of their tile of 32 rows"] = bits[..., (row ^ 16) % len(row), :]
        if height and width:
            ways["are read with their last two axes swapped"] = bits.reshape(bits.mT.shape).mT
        return ((words, moved.view(per_block.dtype)) for words, moved in ways.items())

    def _misread_fp8(self) -> Iterator[Misreading]:
        codes, dtype, name = as_bits(self.values), self.values.dtype, self.slot.name
        fmt = FORMAT_OF_DTYPE[dtype]
        special_values = {"subnormal elements are read as zero": (decode(codes, fmt).abs() < fmt.least_normal, 0)}
        if dtype in (_FN, _FNUZ):
            is_fnuz = dtype == _FNUZ
            other, factor = (
                codes.view(_FN if is_fnuz else _FNUZ),
                codes.new_full((1, 1), 2 if is_fnuz else 0.5, dtype=torch.float32),
            )
            how = (
                "doubled, as when FNUZ bytes are read as FN" if is_fnuz else "halved, as when FN bytes are read as FNUZ"
            )
            # With the other flavour's NaN codes, and without them.
            for misread in (replace(self, values=other), self.times(factor)):
                yield Misreading(Cause.CONSTANT_FACTOR, f"the elements of {name} are {how}", misread)
            special_values["the other FP8 flavour's NaN codes are read as NaN"] = (
                other.float().isnan(),
                fmt.nan_codes[0],
            )
        else:
            yield Misreading(Cause.WRONG_ELEMENTS, f"{name} is read as E4M3", replace(self, values=codes.view(_FN)))
        for words, (affected, code) in special_values.items():
            if affected.any():
                misread = replace(self, values=codes.masked_fill(affected, code).view(dtype))
                yield Misreading(Cause.SPECIAL_VALUES, words, misread, keeps_quantum=True)


def element_values(fmt: Format, dtype: torch.dtype) -> Tensor:
    """What each code stands for under a scale of 1, as float64 on the host."""
    codes = torch.arange(256 if fmt.packing == 1 else 16).byte()
    if fmt.is_integer:
        return codes.view(dtype).double() - fmt.zero_code
    return decode(codes, E2M1 if fmt.packing == 2 else FORMAT_OF_DTYPE[dtype])


def odd_factors(draws: Draws, name: str, *shape: int) -> Tensor:
    """From 3/4 to 3/2, and exact in fp32 but in nothing narrower."""
    return (draws.integers(name, 3 << 20, (3 << 21) - 1, *shape) * 2 + 1).double() * 2.0**-23


def _draw_codes(slot: Slot, values: Tensor, recipe: Recipe, draws: Draws) -> tuple[Tensor, int]:
    """(a code in each byte, the exponent of the power of two that the recipe's own is to stand for)."""
    shape, codes = slot.shape, values.isfinite().nonzero().flatten()
    codes, values = codes.byte(), values[codes]
    largest = float(values.max())
    if recipe.elements == "ones":
        return draws.choice("codes", codes[values == 1], *shape), 0
    if recipe.elements == "whole":
        unit = -1 if len(values) == 16 and (values == 0.5).any() else 0  # FP4 counts in halves.
        counts = values.abs() * 2.0**-unit
        return draws.choice("codes", codes[(counts % 1 == 0) & (counts <= recipe.most) & (counts > 0)], *shape), unit
    if recipe.elements == "any":
        by_size = codes[values.abs().argsort(stable=True)].to(draws.device)
        sums = (*shape[:-2], 1, shape[-1]) if format_named(slot.format).is_summed_down else (*shape[:-1], 1)
        first = draws.integers("band", 0, (len(codes) - 1) // _CODES_IN_A_ROW, *sums) * _CODES_IN_A_ROW
        index = first.clamp(max=len(codes) - _CODES_IN_A_ROW) + draws.integers("codes", 0, _CODES_IN_A_ROW - 1, *shape)
        return by_size[index.int()], round(math.log2(largest))
    bell = (torch.arange(BELL_LEVELS).double() / (BELL_LEVELS // 2) - 1) * largest
    nearest = ((bell.abs() if recipe.elements == "positive" else bell)[:, None] - values).abs().argmin(1)
    # The bell's deviation is about 0.3 of its end.
    return draws.bell_choice("codes", codes[nearest].to(draws.device), *shape), round(math.log2(0.3 * largest))
