"""A launch's arguments as its kernel sees them.

Triton's own binder gives their types. So an annotation counts, and an integer that is 1 becomes a constant.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.backends.compiler import BaseBackend
from triton.runtime import interpreter
from triton.runtime.jit import create_function_from_signature

from moeverify.interpreter.evaluation import as_value, tuple_like
from moeverify.interpreter.floats import handle_of


def bound_arguments(kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """By name: as they were passed, and as values of the language."""
    if "moeverify_binder" not in vars(kernel):
        kernel.moeverify_binder = create_function_from_signature(kernel.signature, kernel.params, BaseBackend)
    passed, specializations, _ = kernel.moeverify_binder(*args, **kwargs)
    types = [specialization[0] for specialization in specializations]
    return passed, dict(zip(passed, map(_typed, passed.values(), types), strict=True))


def _typed(argument: Any, type_name: Any) -> Any:
    if isinstance(type_name, tuple):
        return tuple_like(argument, map(_typed, argument, type_name))
    if type_name == "constexpr":
        return as_value(argument)
    if type_name.startswith("tensordesc"):
        return interpreter._implicit_cvt(argument)
    dtype = tl.str_to_ty(type_name, None)
    if not dtype.is_ptr():
        return tl.tensor(handle_of(np.array([argument]), dtype), dtype)
    if not hasattr(argument, "data_ptr"):  # A parameter that is annotated as a pointer takes a bare address.
        return tl.tensor(handle_of(np.array([argument or 0]), dtype), dtype)
    pointer = interpreter._implicit_cvt(argument)
    return pointer if pointer.dtype.element_ty == dtype.element_ty else _recast(pointer, dtype)


def _recast(pointer: Any, dtype: Any) -> Any:
    return tl.tensor(interpreter.interpreter_builder.create_bitcast(pointer.handle, dtype), dtype)
