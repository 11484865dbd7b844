"""Compiling a Triton kernel once for all sizes and strides."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def jit_unspecialised(function: Callable[..., None]) -> Any:
    """Specimens are many and their speed does not matter, so compile time counts for more than vector loads."""
    parameters = inspect.signature(function).parameters
    names = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)
