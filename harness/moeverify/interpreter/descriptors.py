"""Repairs to tensor descriptors."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.hooks.refusals import NeedsGpu
from moeverify.interpreter.floats import handle_of
from moeverify.interpreter.hints import FalseHint

_Builder = interpreter.InterpreterBuilder
_ir = interpreter._ir
_ALIGNMENT = 16


def install(architecture: Architecture) -> None:
    interpreter.TensorDescHandle.validate = _validate
    _Builder.create_descriptor_load = _load
    _Builder.create_descriptor_reduce = _reduce


def _validate(descriptor: Any) -> None:
    """Triton 3.5 wants strides of 16 elements, where the language asks for 16 bytes."""
    width = descriptor.base.dtype.element_ty.primitive_bitwidth // 8
    starts = [descriptor.base.data.item(), *(stride.data.item() * width for stride in descriptor.strides[:-1])]
    if any(start % _ALIGNMENT for start in starts):
        raise FalseHint(f"a tensor descriptor's base and strides must be multiples of {_ALIGNMENT} bytes")


def _load(builder: Any, descriptor: Any, offsets: Any, cache_modifier: Any, eviction_policy: Any) -> Any:
    pointers, inside = descriptor.materialize_pointers(offsets)
    padding = np.nan if descriptor.padding == _ir.PADDING_OPTION.PAD_NAN else 0.0
    other = handle_of(np.full(inside.shape, padding), pointers.get_element_ty())
    mask = interpreter.TensorHandle(inside, tl.int1)
    return builder.create_masked_load(pointers, mask, other, cache_modifier, eviction_policy, False)


def _reduce(builder: Any, kind: Any, descriptor: Any, value: Any, offsets: Any) -> Any:
    name = kind.name
    if value.dtype.is_floating() and name != "ADD":
        raise NeedsGpu(f"a descriptor's atomic_{name.lower()} of floats")
    if value.dtype.is_floating():
        name = "FADD"
    elif value.dtype.is_int_unsigned() and name in ("MIN", "MAX"):
        name = f"U{name}"
    pointers, inside = descriptor.materialize_pointers(offsets)
    mask, order = interpreter.TensorHandle(inside, tl.int1), (_ir.MEM_SEMANTIC.RELAXED, _ir.MEM_SYNC_SCOPE.GPU)
    return builder.create_atomic_rmw(getattr(_ir.ATOMIC_OP, name), pointers, value, mask, *order)
