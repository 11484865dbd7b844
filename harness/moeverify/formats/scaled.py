"""Operands whose scales may be any positive number: the formats ELEMENT.BLOCK, and NVFP4."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from moeverify.cases.case import Slot
from moeverify.cases.draws import Draws
from moeverify.formats import format_named
from moeverify.formats.operand import Misreading, Recipe
from moeverify.formats.quantized import QuantizedOperand, odd_factors
from moeverify.memory import as_bits
from moeverify.outcome import Cause
from moeverify_references import dequantize_blocks
from moeverify_references.formats import decode_pairs, pack_nibbles, power_of_two, unpack_nibbles

# NVFP4's block scales are drawn about this power of two, which leaves them room in E4M3 on both sides.
_BLOCK_SCALE_EXPONENT = 4
_MOST_SPREAD_SCALES = 1 << 26


class ScaledOperand(QuantizedOperand):
    @classmethod
    def with_scales(
        cls, slot: Slot, values: Tensor, factors: Tensor, exponent: int, recipe: Recipe, draws: Draws
    ) -> Self:
        fmt, zero_points = format_named(slot.format), None
        if fmt.has_zero_points:
            reach = {"ones": 0, "whole": recipe.most, "any": 256}.get(recipe.elements, fmt.zero_code // 4 + 1)
            most = 0 if recipe.elements == "positive" else min(reach, fmt.zero_code - 1)
            offsets = draws.integers("zero points", -min(reach, fmt.zero_code), most, *factors.shape)
            zero_points = (offsets + fmt.zero_code).byte()
        return cls(slot, values, (factors * 2.0**exponent).float(), zero_points)

    @property
    def unit_scales(self) -> Tensor:
        return torch.ones_like(self.scales)

    def dequantize(self, values: Tensor, *per_block: Tensor) -> Tensor:
        fmt, (scales, *zero_points) = self.format, per_block
        elements = unpack_nibbles(values) if fmt.packing == 2 else values
        return dequantize_blocks(elements, scales, (1, fmt.block[1]), zero_points[0] if zero_points else fmt.zero_code)

    def times(self, factors: Tensor) -> Self:
        return replace(self, scales=self.scales * factors.float())

    def cut(self, kept: int) -> Self:
        fmt = self.format
        if not fmt.zero_code:
            return super().cut(kept)
        codes = self._codes.clone()
        zeros = self.zero_points
        codes[..., kept:] = fmt.zero_code if zeros is None else self._per_element(zeros)[..., kept:]
        return self._with_codes(codes)

    def misreadings(self) -> Iterator[Misreading]:
        yield from super().misreadings()
        name, fmt = self.slot.name, self.format
        for dtype, narrow in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
            rounded = replace(self, scales=self.scales.to(dtype).float())
            yield Misreading(Cause.NARROW_INTERMEDIATE, f"the scales of {name} are rounded to {narrow}", rounded)
        inverted = replace(self, scales=self.scales.reciprocal())
        yield Misreading(Cause.WRONG_SCALES, f"{name} is divided by its scales", inverted)
        if fmt.has_tiled_scales and self.places is None:
            yield from self._scales_indexed_by_row()
        if fmt.is_integer:
            yield from self._misread_integers()

    def _scales_indexed_by_row(self) -> Iterator[Misreading]:
        """Such a kernel reads on into the next expert's scales. Past the last it finds what no one can foretell."""
        rows, (blocks, columns), fmt = self.values.shape[-2], self.scales.shape[-2:], self.format
        flat = self.scales.reshape(-1, columns)
        if len(flat) // blocks * rows * columns <= _MOST_SPREAD_SCALES and self.zero_points is None:
            firsts, row = (torch.arange(0, *span, device=flat.device) for span in ((len(flat), blocks), (rows,)))
            scales = flat[(firsts[:, None] + row).clamp(max=len(flat) - 1)].reshape(*self.values.shape[:-1], columns)
            words = f"the scales of {self.slot.name} are indexed by row, not by block of {fmt.block[0]} rows"
            yield Misreading(Cause.WRONG_SCALES, words, replace(self, scales=scales))

    def _misread_integers(self) -> Iterator[Misreading]:
        name, fmt, zeros = self.slot.name, self.format, self.zero_points
        if not fmt.zero_code:
            unsigned = replace(self, values=as_bits(self.values))
            yield Misreading(Cause.WRONG_ELEMENTS, f"the bytes of {name} are read as unsigned", unsigned)
            clamped = replace(self, values=self.values.clamp(min=-127))
            yield Misreading(Cause.SPECIAL_VALUES, f"-128 in {name} is read as -127", clamped)
            return
        if zeros is None:
            signed = self._with_codes(self._codes ^ fmt.zero_code)
            yield Misreading(Cause.WRONG_ELEMENTS, f"the codes of {name} are read as two's complement", signed)
        elif fmt.packing == 1:
            signed = replace(self, values=self.values.view(torch.int8))
            yield Misreading(Cause.WRONG_ELEMENTS, f"the bytes of {name} are read as signed", signed)
        held = torch.full_like(self.scales, fmt.zero_code) if zeros is None else zeros.float()
        ways = {"are taken to be 0": held * 0, "are 1 too large": held + 1, "are 1 too small": held - 1}
        if zeros is not None:
            ways[f"are taken to be {fmt.zero_code}"] = torch.full_like(held, fmt.zero_code)
            row = torch.arange(held.shape[-2], device=held.device)
            ways["come from the other row of each pair"] = held[..., (row ^ 1) % len(row), :]
            ways |= self.misplaced(held)
        for words, wrong in ways.items():
            yield Misreading(
                Cause.WRONG_ZERO_POINTS, f"the zero points of {name} {words}", replace(self, zero_points=wrong)
            )

    @property
    def _codes(self) -> Tensor:
        return unpack_nibbles(self.values) if self.format.packing == 2 else self.values

    def _with_codes(self, codes: Tensor) -> Self:
        return replace(self, values=pack_nibbles(codes) if self.format.packing == 2 else codes)

    def _per_element(self, per_block: Tensor) -> Tensor:
        for axis, edge in zip((-2, -1), self.format.block, strict=True):
            size = self.slot.shape[axis]
            per_block = per_block.repeat_interleave(edge or size, axis).narrow(axis, 0, size)
        return per_block


class Nvfp4Operand(QuantizedOperand):
    global_scale: Tensor

    @classmethod
    def with_scales(
        cls, slot: Slot, values: Tensor, factors: Tensor, exponent: int, recipe: Recipe, draws: Draws
    ) -> Self:
        matrices = slot.axes.get("expert", 1)
        whole = power_of_two(draws.integers("global exponent", 0, recipe.elements != "ones", matrices))
        if recipe.has_odd_scales:
            whole *= odd_factors(draws, "global significand", matrices)
        scales = (factors * 2.0**_BLOCK_SCALE_EXPONENT).float().to(torch.float8_e4m3fn)
        return cls(slot, values, scales, global_scale=(whole * 2.0 ** (exponent - _BLOCK_SCALE_EXPONENT)).float())

    @property
    def unit_scales(self) -> Tensor:
        return torch.ones_like(self.scales, dtype=torch.float32).to(self.scales.dtype)

    def dequantize(self, values: Tensor, *per_block: Tensor) -> Tensor:
        scales, global_scale = per_block
        return dequantize_blocks(decode_pairs(values), scales.double() * global_scale, self.format.block)

    def times(self, factors: Tensor) -> Self:
        return replace(self, global_scale=self.global_scale * factors.float().reshape(1))

    def misreadings(self) -> Iterator[Misreading]:
        yield from super().misreadings()
        name, whole = self.slot.name, self.global_scale
        ways = {"is left out": torch.ones_like(whole), "divides it": 1 / whole, "is applied twice": whole * whole}
        for words, wrong in ways.items():
            yield Misreading(
                Cause.WRONG_SCALES, f"the global scale of {name} {words}", replace(self, global_scale=wrong)
            )
        rounded = replace(self, global_scale=whole.bfloat16().float())
        yield Misreading(Cause.NARROW_INTERMEDIATE, f"the global scale of {name} is rounded to bf16", rounded)
        as_fnuz = replace(self, scales=self.scales.view(torch.float8_e4m3fnuz))
        yield Misreading(Cause.CONSTANT_FACTOR, f"the scales of {name} are read as FNUZ", as_fnuz)
