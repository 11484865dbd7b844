"""A launch's arguments as the bytes that the kernel reads, and the memory that they let it reach."""

import gc
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from moeverify.hooks.observer import Observer
from moeverify.hooks.regions import Region

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}
# Linux maps nothing below the first, and a program's addresses have 47 bits.
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 22, 1 << 47
_LONGEST_TABLE = 1 << 16


class Arguments:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.packed: list[bytes] = []
        # By the address of their storage.
        self._regions: dict[int, Region] = {}
        # Integers that may be addresses, as in a grouped product's table of pointers.
        self._integers: list[int] = []

    def add(self, name: str, kind: str | tuple[Any, ...], value: Any) -> None:
        """`kind` is the type in Triton's signature."""
        if isinstance(kind, tuple):
            for inner, item in zip(kind, value, strict=True):
                self.add(name, inner, item)
        elif kind.startswith("tensordesc"):
            self._add_descriptor(name, value)
        elif kind.startswith("*"):
            self._add_pointer(name, value)
        elif kind in _FLOATS:
            with np.errstate(over="ignore"):
                self.packed.append(np.array(value, _FLOATS[kind]).tobytes())
        elif kind != "constexpr":
            size = max(1, int(kind[1:]) // 8)
            self.packed.append((int(value) % 256**size).to_bytes(size, "little"))
            self._integers.append(int(value))

    def regions(self) -> list[Region]:
        addresses = {n for n in self._integers if _LOWEST_ADDRESS <= n < _HIGHEST_ADDRESS}
        if addresses:
            table = np.array(list(addresses))
            for tensor in filter(_is_in_memory, gc.get_objects()):
                storage = tensor.untyped_storage()
                if ((table >= storage.data_ptr()) & (table < storage.data_ptr() + storage.nbytes())).any():
                    self._reach("a buffer", tensor)
        return _innermost(list(self._regions.values()))

    def _add_descriptor(self, name: str, descriptor: Any) -> None:
        """Triton passes it in pieces, and then its shape and strides again."""
        flags = [descriptor.padding == "nan"]
        if hasattr(descriptor, "round_f32_to_tf32"):
            flags.append(descriptor.round_f32_to_tf32)
        self._add_pointer(name, descriptor.base)
        shape, strides = descriptor.shape, descriptor.strides
        for kind, values in (("i64", [*shape, *strides]), ("i1", flags), ("i32", shape), ("i64", strides)):
            self.add(name, (kind,) * len(values), values)

    def _add_pointer(self, name: str, value: Any) -> None:
        if value is None or isinstance(value, int):
            self.add(name, "u64", value or 0)
            return
        self.packed.append(value.data_ptr().to_bytes(8, "little"))
        tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)  # As from `triton.reinterpret`.
        if not isinstance(tensor, Tensor):
            self._integers.append(value.data_ptr())
            return
        self._reach(name, tensor)
        if tensor.dtype in (torch.int64, torch.uint64) and tensor.numel() <= _LONGEST_TABLE:
            self._integers += tensor.flatten().tolist()

    def _reach(self, name: str, tensor: Tensor) -> None:
        address = tensor.untyped_storage().data_ptr()
        if address not in self._regions:
            self._regions[address] = self._observer.region(tensor, name)


def _is_in_memory(value: object) -> bool:
    # `isinstance` would ask each object for its class, and some answer with a warning.
    return issubclass(type(value), Tensor) and torch._C._has_storage(value)  # type: ignore[arg-type]


def _innermost(regions: list[Region]) -> list[Region]:
    """A guarded buffer lies inside another tensor, which holds its guard bands and is not the kernel's to touch."""

    def holds(outer: Region, inner: Region) -> bool:
        return inner.size > 0 and outer.start < inner.start and inner.start + inner.size < outer.start + outer.size

    return [outer for outer in regions if not any(holds(outer, inner) for inner in regions)]
