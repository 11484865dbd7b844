"""Checks on every load, store and atomic of an interpreted kernel.

An access out of bounds stops the kernel. A race or a read of unwritten memory need not matter: padding may
go to a spare row, and a loaded value may be discarded. So those yield poison and are recorded as hazards,
which explain a wrong output but do not fail a right one.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from moeverify.architectures import Architecture
from moeverify.hooks.observer import Observer, Store, active_observer
from moeverify.hooks.patching import wraps_attribute
from moeverify.hooks.regions import Region
from moeverify.interpreter.source import current_line
from moeverify.outcome import Finding, Status

_Builder = interpreter.InterpreterBuilder
_Lanes = NDArray[np.bool_]


class _Launch:
    """The regions of one launch, by the address of their storage, and the program that is running."""

    def __init__(self, observer: Observer, names: dict[int, str]) -> None:
        self.observer, self._names = observer, names
        self._regions: dict[int, Region] = {}
        self.program = 0
        self.program_ids: tuple[int, ...] = ()
        # A program that has used an integer atomic or a volatile load may hold a lock, or have waited its turn.
        self.synchronised = False

    def region(self, tensor: Tensor) -> Region:
        address = tensor.untyped_storage().data_ptr()
        if address not in self._regions:
            self._regions[address] = self.observer.region(tensor, self._names.get(address, "a buffer"))
        return self._regions[address]


_launch: _Launch | None = None


class _Access:
    """The active lanes of one operation, checked against their region's bounds. Its arrays have an entry for each."""

    def __init__(self, launch: _Launch, region: Region, verb: str, pointers: Any, active: _Lanes) -> None:
        self._launch, self.region, self._shape = launch, region, pointers.data.shape
        # Selecting lanes is slow, and most operations have them all.
        self._active = None if active.all() else np.broadcast_to(active, self._shape)
        self.width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        self._addresses = self.lanes_of(pointers.data)
        self._offsets = self._addresses.view(np.int64) - region.start
        if stray := region.first_stray(self._offsets, self.width):
            wrapped = " (a 32-bit offset may have overflowed)" if region.size >= 1 << 31 else ""
            raise Finding(Status.MEMORY, f"{current_line()}: {verb} {stray}{wrapped}")
        self.index = self._offsets // self.width

    @staticmethod
    def of(verb: str, pointers: Any, active: _Lanes) -> "_Access | None":
        region = getattr(pointers.dtype, "region", None)
        if _launch is None or region is None or not active.any():
            return None
        return _Access(_launch, region, verb, pointers, active)

    def lanes_of(self, tile: NDArray[Any]) -> NDArray[Any]:
        tile = tile if tile.shape == self._shape else np.broadcast_to(tile, self._shape)
        return tile.ravel() if self._active is None else tile[self._active]

    def tile_of(self, values: NDArray[Any], other: Any) -> NDArray[Any]:
        if self._active is None:
            return values.reshape(self._shape)
        tile = np.full(self._shape, other, values.dtype)
        tile[self._active] = values
        return tile

    def read(self) -> NDArray[Any]:
        bits: NDArray[Any] = self.region.words(self.width)[self._offsets]
        return bits

    def write(self, bits: NDArray[Any]) -> None:
        self.region.words(self.width)[self._offsets] = bits

    def poison(self, lanes: _Lanes) -> None:
        self.region.words(self.width)[self._offsets[lanes]] = self.all_ones

    @property
    def all_ones(self) -> int:
        return (1 << 8 * self.width) - 1

    def hazard(self, text: str) -> None:
        self._launch.observer.hazards.setdefault(f"{current_line()}: {text.format(self.region.name)}")

    def check_written(self, text: str) -> None:
        unwritten = self.region.unwritten_elements(self.width)
        if unwritten is not None and unwritten[self.index].any():
            self.hazard(text)

    def mark_written(self, bits: NDArray[Any]) -> None:
        unwritten = self.region.unwritten_elements(self.width)
        if unwritten is not None:
            unwritten[self.index] = 0
        if self.region.is_operand:
            self.hazard("writes to its input {}")
        line = f"{current_line()}, by program {self._launch.program_ids}"
        self._launch.observer.stores.append(Store(line, self.region.storage, self._addresses, bits))

    def contested(self, atomics_too: bool = True) -> _Lanes | None:
        """The lanes whose element another program of this launch has written, if there are any."""
        writers = self.region.writers.get(self.width)
        if writers is None or self._launch.synchronised:
            return None
        earlier = np.abs(writers[self.index]) if atomics_too else writers[self.index]
        foreign: _Lanes = (earlier > 0) & (earlier != self._launch.program)
        return foreign if foreign.any() else None


def install(architecture: Architecture) -> None:
    _follow_launches()
    _tag_pointers()
    _watch_loads()
    _watch_stores()
    _watch_atomics()


def _follow_launches() -> None:
    @wraps_attribute(JITFunction, "run")
    def launch(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        global _launch
        passed = {**dict(zip(self.arg_names, args, strict=False)), **kwargs}
        names = {t.untyped_storage().data_ptr(): name for name, t in passed.items() if isinstance(t, Tensor)}
        observer = active_observer()
        _launch = None if observer is None else _Launch(observer, names)
        with torch._C.DisableTorchFunction():  # The interpreter must find the tensors where they really are.
            return original(self, *args, **kwargs)

    @wraps_attribute(_Builder, "set_grid_idx")
    def next_program(original: Any, self: Any, *index: int) -> None:
        original(self, *index)
        if _launch is not None:
            _launch.program, _launch.program_ids = _launch.program + 1, index
            _launch.synchronised = False


def _tag_pointers() -> None:
    """A pointer's region rides on its handle's type, which the interpreter carries through all arithmetic."""

    def tagged(handle: Any, region: Region | None) -> Any:
        dtype = tl.pointer_type(handle.dtype.element_ty)
        dtype.region = region
        return interpreter.TensorHandle(handle.data, dtype)

    @wraps_attribute(interpreter, "_implicit_cvt")
    def convert(original: Any, argument: Any) -> Any:
        converted = original(argument)
        tensor = interpreter._unwrap_tensor(argument)
        # Triton takes any object with a `data_ptr`. Those of triton_kernels keep their tensor in `data`.
        if hasattr(tensor, "data_ptr") and not isinstance(tensor, Tensor):
            tensor = getattr(tensor, "data", None)
        if _launch is not None and isinstance(tensor, Tensor):
            converted.handle = tagged(converted.handle, _launch.region(tensor))
        return converted

    @wraps_attribute(_Builder, "create_bitcast")
    def cast(original: Any, self: Any, source: Any, dtype: Any) -> Any:
        result = original(self, source, dtype)
        return tagged(result, getattr(source.dtype, "region", None)) if result.dtype.is_ptr() else result

    @wraps_attribute(_Builder, "create_select", "create_join")
    def merge(original: Any, self: Any, *operands: Any) -> Any:
        result = original(self, *operands)
        first, second = (getattr(operand.dtype, "region", None) for operand in operands[-2:])
        return result if first is second else tagged(result, None)


def _watch_loads() -> None:
    @wraps_attribute(_Builder, "create_masked_load")
    def load(original: Any, self: Any, pointers: Any, mask: Any, other: Any, *hints: Any, **named: Any) -> Any:
        access = _Access.of("reads", pointers, _lanes(mask))
        if access is None or _launch is None:
            return original(self, pointers, mask, other, *hints, **named)
        _launch.synchronised |= bool(hints and hints[-1])  # The last hint is `volatile`.
        access.check_written("reads part of {} that nothing has written")
        bits, dtype = access.read(), pointers.get_element_ty()
        if (lanes := access.contested()) is not None:
            access.hazard("reads part of {} that another program of the same launch writes (a race)")
            bits[lanes] = access.all_ones
        values = bits.view(interpreter._get_np_dtype(dtype))
        return interpreter.TensorHandle(access.tile_of(values, 0 if other is None else other.data), dtype)


def _watch_stores() -> None:
    @wraps_attribute(_Builder, "create_masked_store")
    def store(original: Any, self: Any, pointers: Any, value: Any, mask: Any, *hints: Any) -> None:
        access = _Access.of("writes", pointers, _lanes(mask))
        if access is None or _launch is None:
            original(self, pointers, value, mask, *hints)
            return
        bits, contested = access.lanes_of(value.data).view(f"u{access.width}"), access.contested()
        # Writers that agree on the value do no harm.
        raced = np.False_ if contested is None else contested & (access.read() != bits)
        access.write(bits)
        raced = raced | (access.read() != bits)  # Two lanes of this store may disagree too.
        access.mark_written(bits)
        access.region.writers_of(access.width)[access.index] = _launch.program
        if raced.any():
            access.hazard("writes part of {} to which another program or lane writes another value (a race)")
            access.poison(raced)


def _watch_atomics() -> None:
    @wraps_attribute(_Builder, "create_atomic_rmw")
    def update(original: Any, self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
        access = _Access.of("atomically updates", pointers, mask.data)
        before = original(self, operation, pointers, value, mask, *order)
        if access is None or _launch is None:
            return before
        if operation != interpreter._ir.ATOMIC_OP.XCHG:
            access.check_written("atomically updates part of {} that nothing has written")
        _launch.synchronised |= value.dtype.is_int()
        if (lanes := access.contested(atomics_too=False)) is not None:
            access.hazard("atomically updates part of {} that another program plainly stores (a race)")
            access.poison(lanes)
        access.mark_written(access.read())
        access.region.record_atomic(access.index, access.width, _launch.program)
        return before

    @wraps_attribute(_Builder, "create_atomic_cas")
    def compare_and_swap(original: Any, self: Any, pointers: Any, *rest: Any) -> Any:
        _Access.of("atomically updates", pointers, np.ones(1, np.bool_))
        if _launch is not None:
            _launch.synchronised = True
        return original(self, pointers, *rest)


def _lanes(mask: Any) -> Any:
    # Block pointers and descriptors pass a bare array.
    return mask if isinstance(mask, np.ndarray) else mask.data
