"""A case's arguments for a build. The routing is real; large operands have a shape and an address, but no values."""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from moeverify.architectures import Architecture
from moeverify.cases.case import Case
from moeverify.cases.draws import Draws
from moeverify.child.loading import LoadedKernel
from moeverify.child.staging import Staged, arguments_for, posed_to
from moeverify.hooks.as_if_on_gpu import AsIfOnGpu
from moeverify.memory import Poison
from moeverify.ops.problem import problem_type
from moeverify.outcome import Finding, Status
from moeverify.routing.routes import draw_routes

_MOST_FILLED_BYTES = 1 << 24
# Python's mmap module names it only from 3.13 on.
_MAP_NORESERVE = 0x4000
_META = torch.device("meta")
_BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_MOST_DRAWN_ELEMENTS = 1 << 16
_CPU = torch.device("cpu")


class NeedsValues(Finding):
    def __init__(self, operation: object) -> None:
        message = f"it needs device results on the host, for {operation}, and compiling runs nothing"
        super().__init__(Status.UNSUPPORTED, message)


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _on_host(torch.empty(shape, dtype=dtype, device=_META))


def is_blank(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and hasattr(tensor.untyped_storage(), "is_blank")


def forget_values(tensor: Tensor) -> None:
    vars(tensor.untyped_storage())["is_blank"] = True


class Blanks(TorchDispatchMode):
    """What is computed from a blank is a blank, and so is a large allocation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would import all of torch._dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if _is_allocation(func):
            shaped = _shaped(func, args, {**kwargs, "device": _META})
            if shaped.nbytes > _MOST_FILLED_BYTES:
                return _on_host(shaped)
            return func(*args, **kwargs)
        if not any(isinstance(leaf, Tensor) and is_blank(leaf) for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return _overwritten(func, args, kwargs)
        return tree_map_only(Tensor, _on_host, _shaped(func, args, kwargs))


class BlanksOnGpu(AsIfOnGpu):
    """These ways to read a tensor's values do not pass through the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and is_blank(args[0]):
            raise NeedsValues(f"Tensor.{func.__name__}")
        return super().__torch_function__(func, types, args, kwargs)


def _is_allocation(func: Any) -> bool:
    name = func.overloadpacket.__name__.removeprefix("new_").removesuffix("_like")
    return name in ("empty", "empty_strided", "zeros", "ones", "full") and not func._schema.is_mutable


def _shaped(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result, on the device that has only shapes."""
    meta_args, meta_kwargs = tree_map_only(Tensor, _as_meta, (args, kwargs))
    if func is torch.ops.aten.index.Tensor:  # A mask decides the shape, so it keeps what values it has.
        meta_args = (meta_args[0], tree_map_only(Tensor, lambda t: _as_meta(t) if is_blank(t) else t, args[1]))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = _META
    try:
        return func(*meta_args, **meta_kwargs)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or _BY_VALUE & set(func.tags):
            raise NeedsValues(func.overloadpacket) from None
        raise


def _overwritten(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    formal = func._schema.arguments
    given = {**{argument.name: value for argument, value in zip(formal, args, strict=False)}, **kwargs}
    written = [given.get(argument.name) for argument in formal if argument.alias_info and argument.alias_info.is_write]
    for tensor in filter(torch.is_tensor, tree_leaves(written)):
        forget_values(tensor)
    returned = tuple(written[: len(func._schema.returns)])
    return returned[0] if len(returned) == 1 else returned or None


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _on_host(shaped: Tensor) -> Tensor:
    size = max(shaped.untyped_storage().nbytes(), shaped.element_size())
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=shaped.dtype, device="cpu").set_(storage, 0, shaped.shape, shaped.stride())
    forget_values(tensor)
    return tensor


def staged_arguments(kernel: LoadedKernel, case: Case, architecture: Architecture) -> tuple[Case, dict[str, Any]]:
    """With the case as the kernel is presented with it."""
    routing = _Recorded(case.seed, _CPU)
    draw_routes(case, routing)
    # A launch is specialised on no value, and the other families of data choose elements by theirs.
    plain, draws = case.near(data="normal", sequence="repeat"), _Sparing(case.seed, _CPU, routing.drawn)
    with Blanks():  # type: ignore[no-untyped-call]
        problem = problem_type(case.op).draw(plain, draws, getattr(torch, architecture.fp8))
        problem = posed_to(kernel, problem, kernel.declaration.conventions)
        arguments = Staged(case, arguments_for(kernel, problem, Poison.JUNK), Poison.JUNK, {}).arguments
        return problem.presented_to(kernel.parameters).case.near(data=case.data, sequence=case.sequence), arguments


@dataclass(frozen=True)
class _Recorded(Draws):
    drawn: set[str] = field(default_factory=set)

    def mapped(self, name: str, shape: Sequence[int], convert: Callable[[Tensor], Tensor]) -> Tensor:
        self.drawn.add(name)
        return super().mapped(name, shape, convert)


@dataclass(frozen=True)
class _Sparing(Draws):
    routing: set[str]

    def mapped(self, name: str, shape: Sequence[int], convert: Callable[[Tensor], Tensor]) -> Tensor:
        if name in self.routing or math.prod(shape) <= _MOST_DRAWN_ELEMENTS:
            return super().mapped(name, shape, convert)
        return blank(shape, convert(torch.zeros(1, dtype=torch.int64)).dtype)
