"""Hostile memory for what a kernel allocates itself: guard bands round it, and poison in it."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moeverify.hooks.observer import Observer
from moeverify.memory import Poison, guard_bytes, window

_aten = torch.ops.aten
_UNINITIALISED = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_permuted,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
}
_ZEROED = {_aten.zeros, _aten.zeros_like, _aten.new_zeros}
_FILLED = {_aten.ones, _aten.ones_like, _aten.new_ones, _aten.full, _aten.full_like, _aten.new_full}
_RESIZING = {_aten.resize_, _aten.resize_as_}
_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect
_BACKENDS = torch._C._dispatch_keyset_full_after(_BACKEND_SELECT)
# Beyond this, buffers that the kernel has let go are checked and released.
_MOST_HELD_BYTES = 1 << 26

# Of c10::StorageImpl, the part in which to look. Its flags follow the pointer and the size.
_BYTES_SEARCHED = 72
_SAMPLES = 8


@dataclass(frozen=True)
class Allocation:
    description: str
    arena: Tensor
    guard: int
    poison: int
    in_use: StorageWeakRef

    def damage(self) -> Tensor:
        """[whether the guard before it changed, whether the one after it did]"""
        guards = (self.arena[: self.guard], self.arena[-self.guard :])
        return torch.stack([(guard != self.poison).any() for guard in guards])


class HostileAllocator(TorchDispatchMode):
    """Sees every allocation that goes through torch's dispatcher, from C++ too."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, poison: Poison, observer: Observer, earlier: list[Allocation]) -> None:
        """`earlier` are the buffers of previous calls that are still in use, such as a cached workspace."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._poison, self._observer = device, poison, observer
        self.held = list(earlier)
        self._held_bytes = 0
        self._checked: list[tuple[str, Tensor]] = []
        self.arena_sizes: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would import all of torch._dynamo.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or `torch.compile` would run its function as it stands, and not the code that ships.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):  # Such as `torch.cond`.
            return func(*args, **kwargs)
        if func.namespace != "aten":
            return self._custom_op(func, args, kwargs)
        if func.overloadpacket in _RESIZING:
            return self._resize(func, args, kwargs)
        if func._schema.is_mutable:
            self._before_write(args, kwargs)
            return func(*args, **kwargs)
        result, kind = func(*args, **kwargs), func.overloadpacket
        is_allocation = kind in _UNINITIALISED or kind in _ZEROED or kind in _FILLED
        if not is_allocation or type(result) is not Tensor:
            return result
        if result.device != self._device or result.layout != torch.strided or not result.numel():
            return result
        original = result if kind in _FILLED else None
        like, size = result.new_empty(()).expand(result.shape), result.untyped_storage().nbytes()
        strides = result.stride()
        del result  # It may be too large to hold twice.
        guarded = self._guarded(like, strides, size, is_written=kind not in _UNINITIALISED)
        if kind in _ZEROED:
            guarded.zero_()
        elif original is not None:
            guarded.untyped_storage().copy_(original.untyped_storage())
        return guarded

    def stray_write(self) -> str | None:
        """Where a guard band was written, if one was."""
        self._check(self.held)
        self.held = [allocation for allocation in self.held if not allocation.in_use.expired()]
        flags = torch.stack([damage for _, damage in self._checked]).tolist() if self._checked else []
        for (description, _), (before, after) in zip(self._checked, flags, strict=True):
            if before or after:
                return f"wrote {'before the start' if before else 'past the end'} of {description}"
        return None

    def _custom_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        """torch leaves a mode while it handles an op. A whole layer may be one op, so its body runs inside again."""
        self._observer.has_custom_op = True
        selects = func.has_kernel_for_dispatch_key(_BACKEND_SELECT)
        keys = torch._C.DispatchKeySet(_BACKEND_SELECT if selects else torch._C.DispatchKey.Undefined)
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            keys = keys | (torch._C._dispatch_keys(tensor) & _BACKENDS)
        with self:
            return func.redispatch(keys, *args, **kwargs)

    def _resize(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Growing a tensor is another way to get unwritten memory."""
        storage = args[0].untyped_storage()
        size = storage.nbytes()
        tensor = func(*args, **kwargs)
        if storage.nbytes() > size:
            tensor.new_empty(0, dtype=torch.uint8).set_(storage)[size:] = self._poison.byte(tensor.dtype)
        return tensor

    def _guarded(self, like: Tensor, strides: tuple[int, ...], size: int, is_written: bool) -> Tensor:
        if self._held_bytes > _MOST_HELD_BYTES:
            self._release_unused()
        guard, poison = guard_bytes(size), self._poison.byte(like.dtype)
        arena = torch.full((size + 2 * guard,), poison, dtype=torch.uint8, device=self._device)
        tensor = window(arena, guard, size, like, strides)
        make_resizable(tensor.untyped_storage())
        description = f"a {str(like.dtype).removeprefix('torch.')} buffer {list(like.shape)} that it allocated"
        self.held.append(Allocation(description, arena, guard, poison, StorageWeakRef(tensor.untyped_storage())))
        self._held_bytes += len(arena)
        self.arena_sizes.add(len(arena))
        self._observer.unwritten.pop(tensor.data_ptr(), None)
        if not is_written and self._device.type == "cpu":
            self._observer.unwritten[tensor.data_ptr()] = np.ones(-(-size // 8) * 8, np.uint8)
        return tensor

    def _release_unused(self) -> None:
        unused = [allocation for allocation in self.held if allocation.in_use.expired()]
        self._check(unused)
        for allocation in unused:
            self._observer.unwritten.pop(allocation.arena.data_ptr() + allocation.guard, None)
        self.held = [allocation for allocation in self.held if not allocation.in_use.expired()]
        self._held_bytes = 0

    def _check(self, allocations: list[Allocation]) -> None:
        self._checked += [(allocation.description, allocation.damage()) for allocation in allocations]

    def _before_write(self, args: Any, kwargs: Any) -> None:
        for tensor in tree_leaves((args[:1], kwargs.get("out"))):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                # Which elements a torch operation writes is not known, so the whole buffer counts as written.
                self._observer.unwritten.pop(tensor.untyped_storage().data_ptr(), None)


# While a compiled function runs, Dynamo would otherwise trace the allocator as well.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(
    HostileAllocator.__torch_dispatch__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
)


def make_resizable(storage: torch.UntypedStorage) -> None:
    """A guarded buffer's storage is a slice of a larger one, and a kernel may resize it like any other.

    torch gives a slice all that it needs for that, but clears the flag that permits it and offers no way to set it.
    So that one byte is set in place. It is looked for, not assumed, and where it is not found nothing changes.
    """
    if (offset := _flag_offset()) is not None:
        ctypes.c_bool.from_address(storage._cdata + offset).value = True


@cache
def _flag_offset() -> int | None:
    """The only byte that is 1 in every ordinary storage, and 0 in a slice of each."""
    wholes = [torch.UntypedStorage(512) for _ in range(_SAMPLES)]
    slices = [whole[:] for whole in wholes]
    in_wholes, in_slices = (
        [ctypes.string_at(one._cdata, _BYTES_SEARCHED) for one in kind] for kind in (wholes, slices)
    )
    found = [
        offset
        for offset in range(_BYTES_SEARCHED)
        if all(one[offset] == 1 for one in in_wholes) and all(one[offset] == 0 for one in in_slices)
    ]
    return found[0] if len(found) == 1 else None
