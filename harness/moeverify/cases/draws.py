"""Random tensors that are the same on every device and torch version.

An element is an integer hash of the seed, the tensor's name and the element's coordinates. So it does not
change when a size or another field of the case does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.cases.case import stable_hash

BELL_LEVELS = 1021

_WORD = (1 << 32) - 1
_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Draws:
    seed: int
    device: torch.device

    def derived(self, *names: object) -> "Draws":
        """Independent of these, whatever names are drawn from each."""
        return replace(self, seed=stable_hash(self.seed, *names))

    def mapped(self, name: str, shape: Sequence[int], convert: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `convert` to each element's 32 random bits, a slab at a time to bound the memory."""
        rows = torch.full((), stable_hash(self.seed, name), device=self.device)
        for size in shape[:-1]:
            rows = self._extended(rows, size)
        rows_at_once = max(1, _ELEMENTS_AT_ONCE // max(1, shape[-1]))
        slabs = [convert(self._extended(slab, shape[-1])) for slab in rows.flatten().split(rows_at_once)]
        return torch.cat(slabs).reshape(shape)

    def integers(self, name: str, least: int, most: int, *shape: int) -> Tensor:
        dtype = torch.int16 if max(-least, most) < 1 << 15 else torch.int64
        return self.mapped(name, shape, lambda bits: (bits % (most - least + 1) + least).to(dtype))

    def one_in(self, name: str, odds: int, *shape: int) -> Tensor:
        return self.mapped(name, shape, lambda bits: bits % odds == 0)

    def choice(self, name: str, values: Sequence[float] | Tensor, *shape: int) -> Tensor:
        table = torch.as_tensor(values, device=self.device)
        return self.mapped(name, shape, lambda bits: table[bits % len(table)])

    def nonzero(self, name: str, most: int, *shape: int) -> Tensor:
        """Integers from -most to most without 0, as int16."""
        values = [value for value in range(-most, most + 1) if value]
        return self.choice(name, torch.tensor(values, dtype=torch.int16), *shape)

    def bell(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Nearly normal values with a deviation of 1.15, all below 4."""

        def convert(bits: Tensor) -> Tensor:
            fraction = _mixed(bits) & 0x3FFF
            return ((((_byte_sum(bits) - BELL_LEVELS // 2) << 14) | fraction).float() * 2.0**-21).to(dtype)

        return self.mapped(name, shape, convert)

    def bell_choice(self, name: str, table: Tensor, *shape: int) -> Tensor:
        """Entries of a table of BELL_LEVELS values, its middle the most often."""
        return self.mapped(name, shape, lambda bits: table[_byte_sum(bits)])

    def bytes(self, name: str, *shape: int) -> Tensor:
        words = (*shape[:-1], math.ceil(shape[-1] / 4))
        return self.mapped(name, words, lambda bits: (bits - (1 << 31)).int()).view(torch.uint8)[..., : shape[-1]]

    def permutation(self, name: str, size: int) -> Tensor:
        return self.mapped(name, (size,), lambda bits: bits).argsort(stable=True)

    def _extended(self, hashes: Tensor, size: int) -> Tensor:
        coordinates = _mixed(torch.arange(1, size + 1, device=self.device))
        return _mixed(hashes[..., None] ^ coordinates)


def _mixed(words: Tensor) -> Tensor:
    # Both multipliers are below 2**31, so that no product overflows int64.
    words = ((words ^ (words >> 16)) * 0x21F0AAAD) & _WORD
    words = ((words ^ (words >> 15)) * 0x735A2D97) & _WORD
    return words ^ (words >> 15)


def _byte_sum(bits: Tensor) -> Tensor:
    pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
    return (pairs & 0xFFFF) + (pairs >> 16)
