"""Hostile memory: whatever a kernel must not depend on holds poison, and every buffer has guard bands.

There are two poisons because each hides something. NaN shows a stray read that is multiplied by zero, but a maximum or
a comparison may swallow it. Finite junk shows those. `Placed` lays out an operand, and `child.allocator` does as
much for the buffers that a kernel allocates.
"""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from moeverify.cases.case import FAR_LAYOUTS

GUARD_ALIGNMENT = 256

_FAR_GUARD = 1024
_BYTES_AT_ONCE = 1 << 28
# Python's mmap module names it only from 3.13 on.
_MAP_NORESERVE = 0x4000


class Poison(Enum):
    NAN = "NaN"
    JUNK = "junk"

    def byte(self, dtype: torch.dtype) -> int:
        if self is Poison.JUNK:
            # Between 2 and 13 in every float format, so it neither hides nor absorbs what is added to it.
            return 0x41
        # All ones is NaN in the other float formats and in E8M0, and -1 as an index.
        return 0x80 if dtype == torch.float8_e4m3fnuz else 0xFF

    def bits(self, dtype: torch.dtype) -> int:
        """One element of poison, as a value of `as_bits`."""
        return int.from_bytes(bytes([self.byte(dtype)]) * dtype.itemsize, signed=dtype.itemsize > 1)

    def over(self, tensor: Tensor, mask: Tensor) -> Tensor:
        return as_bits(tensor).masked_fill(mask, self.bits(tensor.dtype)).view(tensor.dtype)


def as_bits(tensor: Tensor) -> Tensor:
    """A view as integers, in which NaN equals itself and FP8 can be indexed."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def guard_bytes(span: int) -> int:
    """Wide enough to take a tile that overshoots by whole rows, and a multiple of the usual alignment."""
    return min(max(span, 1 << 14), 1 << 20) // GUARD_ALIGNMENT * GUARD_ALIGNMENT


def window(arena: Tensor, start: int, size: int, like: Tensor, strides: tuple[int, ...], offset: int = 0) -> Tensor:
    """A tensor whose storage is `size` bytes of the arena and no more, so that it cannot see its guards."""
    storage = arena.untyped_storage()[start : start + size]
    return arena.new_empty(0, dtype=like.dtype).set_(storage, offset, like.shape, strides)


def far_span(element_bytes: int) -> int:
    """Bytes enough that the last fifth of the rows lies past both 2**31 elements and 2**32 bytes."""
    return max(element_bytes << 31, 1 << 32) * 5 // 4


@dataclass(frozen=True)
class Geometry:
    """In elements. The offset is from an aligned address."""

    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return Geometry(tuple(tensor.stride()), tensor.data_ptr() % GUARD_ALIGNMENT // tensor.element_size())

    def overlaps(self, shape: Sequence[int]) -> bool:
        """Whether two elements may share an address, as in an expanded tensor."""
        reach = 0
        for stride, size in sorted(zip(self.strides, shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False


class Placed:
    """`tensor` is what the kernel gets. `variety` makes the gaps of different operands differ."""

    def __init__(self, values: Tensor, layout: str | Geometry, variety: int, poison: Poison) -> None:
        if not values.numel() or (isinstance(layout, Geometry) and layout.overlaps(values.shape)):
            layout = "contiguous"
        element = values.element_size()
        geometry = layout if isinstance(layout, Geometry) else _geometry(values, layout, variety)
        last = sum((size - 1) * stride for size, stride in zip(values.shape, geometry.strides, strict=True))
        span = (geometry.offset + last + 1) * element if values.numel() else 0

        far = layout in FAR_LAYOUTS
        guard = _FAR_GUARD if far else guard_bytes(span)
        arena = _arena(span + 2 * guard, values.device, sparse=far)
        self._surroundings = arena
        # Where the elements leave no gaps, only the two guard bands need to be looked at.
        self._is_dense = span == values.nbytes and not far
        if self._is_dense:
            self._surroundings = arena.as_strided((2, guard), (guard + span, 1))
        elif far:  # Far rows are gigabytes apart, so only their surroundings are ever touched.
            *_, row_axis, column_axis = _axis_order(values.dim(), str(layout))
            length = values.shape[column_axis]
            rows = (values.numel() // length, length * element + 2 * guard)
            self._surroundings = arena.as_strided(rows, (geometry.strides[row_axis] * element, 1))
        self._poison = poison
        self._surroundings.fill_(poison.byte(values.dtype))
        self._new_tensor = partial(window, arena, guard, span, values, geometry.strides, geometry.offset)
        self.tensor = self._new_tensor()
        self._geometry = (self.tensor.shape, self.tensor.stride(), self.tensor.data_ptr())
        self.refill(values)

    def refill(self, values: Tensor) -> None:
        self._values = values
        as_bits(self.tensor).copy_(as_bits(values))

    def recycle(self, values: Tensor) -> bool:
        """Put them in a new tensor at the same address, as an allocator would. False if the old one is still held."""
        old, self.tensor = StorageWeakRef(self.tensor.untyped_storage()), self._new_tensor()
        if old.expired():
            self.refill(values)
        return bool(old.expired())

    def restore(self) -> None:
        self.refill(self._values)

    def damage(self, is_output: bool = False) -> Tensor:
        """[whether the operand changed, whether the poison round it did], without waiting for the device.

        An output may hold anything, so long as it stays where it is.
        """
        if (self.tensor.shape, self.tensor.stride(), self.tensor.data_ptr()) != self._geometry:
            return torch.tensor([True, False], device=self._values.device)
        changed = torch.zeros((), dtype=torch.bool, device=self._values.device)
        held = self.tensor.detach() if is_output else self._values
        if not is_output:
            for placed, original in zip(_slabs(as_bits(self.tensor)), _slabs(as_bits(held)), strict=True):
                changed |= (placed != original).any()
        own_bytes = 0 if self._is_dense else self._unpoisoned(held.contiguous().flatten().view(torch.uint8))
        return torch.stack((changed, self._unpoisoned(self._surroundings) != own_bytes))

    def _unpoisoned(self, memory: Tensor) -> Tensor:
        poison = self._poison.byte(self._values.dtype)
        return torch.stack([(slab != poison).count_nonzero() for slab in _slabs(memory)]).sum()


def _slabs(tensor: Tensor) -> tuple[Tensor, ...]:
    row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
    return torch.split(tensor, max(1, _BYTES_AT_ONCE // max(1, row_bytes)))


def _geometry(values: Tensor, layout: str, variety: int) -> Geometry:
    if values.dim() == 1 and layout in ("transposed", "permuted"):
        layout = "stepped"
    order = _axis_order(values.dim(), layout)
    pitches = _pitches([values.shape[axis] for axis in order], layout, variety, values.element_size())
    strides = tuple(pitches[order.index(axis)] for axis in range(values.dim()))
    return Geometry(strides, 1 + 2 * variety if layout in ("offset", "odd") else 0)


def _axis_order(dimensions: int, layout: str) -> list[int]:
    order = list(range(dimensions))
    if layout in ("transposed", "far_transposed"):
        order[-2:] = order[-1], order[-2]
    elif layout == "permuted":
        order[:2] = order[1], order[0]
    return order


def _pitches(sizes: list[int], layout: str, variety: int, element: int) -> list[int]:
    """The stride of each axis, outermost first."""
    pitches = [2 + variety % 2 if layout == "stepped" else 1]
    for size in reversed(sizes[1:]):
        pitch = max(size, 1) * pitches[0]
        is_row = len(pitches) == 1
        if layout == "odd":
            pitch = (pitch + 2 + 2 * variety) | 1
        elif layout == "padded" and is_row:
            pitch = (pitch // 16 + 2 + variety) * 16
        elif layout in FAR_LAYOUTS and is_row:
            spread = far_span(element) // element // max(1, math.prod(sizes[:-1]) - 1)
            pitch = (max(spread, pitch + 2 * _FAR_GUARD) // GUARD_ALIGNMENT + 1) * GUARD_ALIGNMENT
        pitches.insert(0, pitch)
    return pitches


def _arena(size: int, device: torch.device, sparse: bool) -> Tensor:
    if device.type != "cpu" or not sparse:
        return torch.empty(size, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8)
