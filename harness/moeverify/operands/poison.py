"""What fills the memory that a kernel must not depend on."""

from enum import Enum

import torch
from torch import Tensor

GUARD_ALIGNMENT = 256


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
