"""Remembering what Triton works out anew at every operation. Describing a result costs more than computing it."""

import operator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.interpreter.patching import wraps_attribute


def install(architecture: Architecture) -> None:
    _remember_storage_types()
    _remember_block_types()
    _remember_shapes()


def _remember_storage_types() -> None:
    known: dict[str, Any] = {}

    @wraps_attribute(interpreter, "_get_np_dtype")
    def storage_type(original: Any, dtype: Any) -> Any:
        name = dtype.scalar.name
        return known[name] if name in known else known.setdefault(name, original(dtype))


def _remember_block_types() -> None:
    original = tl.block_type.__init__
    known: dict[tuple[Any, ...], dict[str, Any]] = {}

    def describe(self: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *map(operator.index, shape))
        if key not in known:
            original(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key], element_ty=element_ty)

    tl.block_type.__init__ = describe


def _remember_shapes() -> None:
    original = tl.tensor.__init__
    known: dict[str, dict[str, Any]] = {}

    def describe(self: Any, handle: Any, type: Any) -> None:
        if type.name not in known:
            original(self, handle, type)
            known[type.name] = {**vars(self), "handle": None}
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = describe
