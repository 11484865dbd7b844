"""Stand-ins for the vendors' maths libraries. Any other code from outside the language is refused."""

import inspect
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.hooks.refusals import NeedsGpu
from moeverify.interpreter.floats import handle_of, values_of

_MODULES = ("libdevice", "cuda.libdevice", "hip.libdevice")
_NAMED_AS_IN_NUMPY = "abs ceil copysign cos cosh exp exp2 expm1 floor fmod isinf isnan log log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc"  # fmt: skip # noqa: E501
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NAMED_AS_IN_NUMPY.split()},
    "div_rn": np.divide,
    "erf": np.vectorize(math.erf, otypes="d"),
    "erfc": np.vectorize(math.erfc, otypes="d"),
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_tanhf": np.tanh,
    "fma": lambda x, y, z: x * y + z,
    "ldexp": lambda x, exponent: x * 2.0**exponent,
    "nearbyint": np.rint,
    "normcdf": np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2, otypes="d"),
    "pow": np.power,
    "rcp_rn": np.reciprocal,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: x**-0.5,
}


def install(architecture: Architecture) -> None:
    interpreter.InterpreterBuilder.create_inline_asm = _refuse_assembly
    interpreter.InterpreterBuilder.create_extern_elementwise = _refuse_external
    for module_name in _MODULES:
        module = import_module(f"triton.language.extra.{module_name}")
        for name, member in list(vars(module).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(module, name, tl.core.builtin(_stand_in(name)))


def _refuse_assembly(*arguments: Any) -> None:
    raise NeedsGpu("inline assembly")


def _refuse_external(builder: Any, library: str, path: str, symbol: str, *arguments: Any) -> None:
    raise NeedsGpu(f"the external function {symbol}")


def _stand_in(name: str) -> Callable[..., Any]:
    def call(*arguments: Any, _semantic: Any) -> Any:
        if name not in _FUNCTIONS:
            raise NeedsGpu(f"libdevice.{name}")
        tensors = [_semantic.to_tensor(argument) for argument in arguments]
        result = _FUNCTIONS[name](*(values_of(tensor.handle).astype(np.float64) for tensor in tensors))
        dtype = tl.int1 if result.dtype == np.bool_ else tensors[0].dtype
        is_block = any(tensor.type.is_block() for tensor in tensors)
        return tl.tensor(handle_of(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return call
