"""Activations, weights and a bias in any formats, for each family of data. Stored ids rest on every draw here.

The formats draw their own tensors, from recipes that are chosen here to give products of about 4. Neighbouring scales
differ on every family but `constant`, so that a misread one shows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.cases.case import Slot
from moeverify.cases.draws import Draws
from moeverify.formats import Format, format_named
from moeverify.formats.operand import Recipe, operand_type

# The families whose rows have few terms, of few bits. Their codes' sums are exact even in an FP8 instruction.
SHORT_DATA = ("exact", "rounding", "fine")

# How many activations of a row are not zero. 64 products of at most 7 by 7 stay below 2**13.
_TERMS = {"exact": 4, "fine": 8, "rounding": 64}
_MOST_IN_FP8 = 7
# A wide float takes up to this much of the unit, so that sums pass fp16's 11 bits. Integers take every code.
_MOST_IN_FLOATS, _MOST_IN_INTEGERS = 31, 128
# On wide data one operand's scales are this many binades above what fp16 holds well, and the other's as many below.
_WIDE_REACH = 20


@dataclass(frozen=True)
class Factors:
    """`exact_exponent`: exact products are whole multiples of 2**this, if that matters more than their size.

    `terms`: the most that one sum has, if it does not run along the activations' rows.
    """

    data: str
    draws: Draws
    fp8: torch.dtype
    exact_exponent: int | None = None
    terms: int | None = None

    def operands(self, slots: Sequence[Slot]) -> tuple[dict[str, Tensor], Tensor]:
        """For the slots of activations, weights and any bias: (their tensors, each output's quantum or 0)."""
        a, w, *bias = slots
        recipes = self._whole(a, w) if self.data in SHORT_DATA else self._realistic(a, w)
        tensors = self.drawn(a, recipes[0]) | self.drawn(w, recipes[1])
        is_whole = recipes[0].elements in ("ones", "whole") and self.data != "fine"
        quantum = 2.0 ** (recipes[0].exponent + recipes[1].exponent) if is_whole else 0
        for slot in bias:
            draws = self.draws.derived(slot.name)
            if self.data == "constant":
                tensors[slot.name] = torch.ones(slot.shape, device=draws.device)
            else:
                drawn = (
                    draws.nonzero("whole", 15, *slot.shape) * quantum if quantum else draws.bell("real", *slot.shape)
                )
                tensors[slot.name] = drawn.float()
        return tensors, torch.full(w.shape[1:2], quantum, dtype=torch.float64, device=self.draws.device)

    def drawn(self, slot: Slot, recipe: Recipe) -> dict[str, Tensor]:
        return operand_type(slot.format).draw(slot, recipe, self.draws.derived(slot.name), self.fp8).tensors

    def _whole(self, a: Slot, w: Slot) -> tuple[Recipe, Recipe]:
        formats = [format_named(slot.format) for slot in (a, w)]
        most = [self._most(fmt, is_fp8_product=all(each.promoted_every for each in formats)) for fmt in formats]
        terms = self.terms or a.used_width
        period = min(a.used_width, math.ceil(terms / _TERMS[self.data]))
        phase = self.draws.integers("phase", 0, period - 1, *a.shape[:-1], 1)
        kept = torch.arange(a.shape[-1], device=self.draws.device) % period == phase
        # The elements' RMS is about 0.6 of their most, and that of the two spreads together about 4.
        typical = 1.5 * math.sqrt(terms / period) * math.prod(most)
        exponent = 2 - round(math.log2(typical)) if self.exact_exponent is None else self.exact_exponent
        recipe = Recipe("whole", has_odd_scales=self.data == "fine")
        return (
            replace(recipe, exponent=exponent // 2, most=most[0], spread=(0, 1), kept=kept),
            replace(recipe, exponent=exponent - exponent // 2, most=most[1], spread=(0, 2)),
        )

    def _most(self, fmt: Format, is_fp8_product: bool) -> int:
        if self.data == "exact":
            return 3
        if is_fp8_product or self.data == "fine" or fmt.packing == 2:
            return _MOST_IN_FP8 + fmt.is_integer
        return _MOST_IN_INTEGERS if fmt.is_integer else _MOST_IN_FLOATS

    def _realistic(self, a: Slot, w: Slot) -> tuple[Recipe, Recipe]:
        if self.data == "constant":
            return Recipe("ones"), Recipe("ones")
        bits = math.log2(self.terms or a.used_width)
        exponent = 1 - round(bits) if self.data == "positive" else -round(bits / 2)
        recipe = Recipe("positive" if self.data == "positive" else "bell", spread=(-2, 2), has_odd_scales=True)
        reach = 0
        if self.data == "wide":
            has_range = "fp16" not in (a.format, w.format)
            recipe = replace(recipe, elements="any", spread=(-9 if has_range else -3, 2))
            reach = _WIDE_REACH * has_range
        # With few scales, chance would decide how large all the products are.
        a_recipe, w_recipe = (
            replace(recipe, spread=(0, 2)) if format_named(slot.format).block[0] is None else recipe for slot in (a, w)
        )
        return (
            replace(a_recipe, exponent=exponent // 2 + reach),
            replace(w_recipe, exponent=exponent - exponent // 2 - reach),
        )
