"""The memory behind one pointer argument: where it ends, and who has written it."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_SEVERAL_ATOMICS = np.iinfo(np.int32).min + 1


@dataclass
class Region:
    name: str
    start: int
    size: int
    # For an operand with gaps, (size, stride in bytes) of each axis, outermost first.
    axes: list[tuple[int, int]] = field(default_factory=list)
    element_bytes: int = 1
    is_operand: bool = False
    # Non-zero for each byte that nothing has written since it was allocated.
    unwritten: NDArray[np.uint8] | None = None
    # By element size, the program that last wrote each element in this launch, negated for an atomic.
    writers: dict[int, NDArray[np.int32]] = field(default_factory=dict)
    storage: object = None
    _words: dict[int, NDArray[Any]] = field(default_factory=dict)

    @staticmethod
    def of_storage(tensor: Tensor, name: str) -> "Region":
        storage = tensor.untyped_storage()
        return Region(name, storage.data_ptr(), storage.nbytes(), storage=storage)

    @staticmethod
    def of_operand(tensor: Tensor, name: str) -> "Region":
        element = tensor.element_size()
        axes = [(size, stride * element) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        axes = sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1])
        span = sum((size - 1) * stride for size, stride in axes) + element if tensor.numel() else 0
        has_gaps = span != tensor.numel() * element
        return Region(name, tensor.data_ptr(), span, axes if has_gaps else [], element, is_operand=True)

    def first_stray(self, offsets: NDArray[np.int64], width: int) -> str | None:
        """Where the first access of `width` bytes that is not wholly inside an element lies."""
        if offsets.min() < 0:
            return f"{-int(offsets[offsets < 0][0])} bytes before the start of {self.name}"
        if offsets.max() + width > self.size:
            beyond = int(offsets[offsets + width > self.size][0]) + width - self.size
            return f"{beyond} bytes past the end of {self.name}"
        for edge in {0, max(0, width - self.element_bytes)} if self.axes else ():
            rest, in_gap = offsets + edge, np.zeros(len(offsets), np.bool_)
            for size, stride in self.axes:
                index, rest = np.divmod(rest, stride)
                in_gap |= index >= size
            in_gap |= rest >= self.element_bytes
            if in_gap.any():
                return f"a gap between the strided elements of {self.name}, at byte {int(offsets[in_gap][0])}"
        return None

    def words(self, width: int) -> NDArray[Any]:
        """The memory itself, as the word of `width` bytes at each byte's offset."""
        if width not in self._words:
            memory = (ctypes.c_char * self.size).from_address(self.start)
            self._words[width] = np.ndarray(self.size - width + 1, f"u{width}", memoryview(memory), strides=(1,))
        return self._words[width]

    def unwritten_elements(self, width: int) -> NDArray[Any] | None:
        return None if self.unwritten is None else self.unwritten.view(f"u{width}")

    def writers_of(self, width: int) -> NDArray[np.int32]:
        if width not in self.writers:
            self.writers[width] = np.zeros(self.size // width + 1, np.int32)
        return self.writers[width]

    def record_atomic(self, index: NDArray[np.int64], width: int, program: int) -> None:
        writers = self.writers_of(width)
        before = writers[index]
        alone = (before == 0) | (before == -program)
        writers[index] = np.where(before > 0, before, np.where(alone, -program, _SEVERAL_ATOMICS))
