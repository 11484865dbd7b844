"""Launching a kernel in the interpreter, as Triton would launch it on a GPU.

The stock interpreter has a class of its own for `@triton.jit` functions, which code that inspects or generates
kernels does not expect. Here they all stay real JITFunctions, and only their `run` is replaced.
"""

import dataclasses
import itertools
import math
import operator
import sys
import warnings
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import BaseBackend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

from moeverify.architectures import Architecture
from moeverify.hooks.absent_gpu import Driver, answer_for_torch, triton_target
from moeverify.hooks.refusals import NeedsGpu, StandIn
from moeverify.interpreter.evaluation import as_value, evaluate, tuple_like
from moeverify.interpreter.floats import handle_of
from moeverify.outcome import TOO_LARGE

# More would take so long that a sound kernel could miss its deadline.
_MOST_PROGRAMS = 20_000


class _CompiledKernel(StandIn):
    """What a launch returns."""

    stands_for = "the compiled kernel"

    def __getitem__(self, grid: Any) -> Any:
        raise NeedsGpu("launching a compiled kernel")


def install(architecture: Architecture) -> None:
    triton.runtime.driver.set_active(Driver(triton_target(architecture)))
    answer_for_torch(architecture)
    _restore_library()
    interpreter.InterpretedFunction = JITFunction
    JITFunction.run = run
    # The interpreter's builder takes Triton's own types, which unlike MLIR's have a sign.
    tl.dtype.to_ir = lambda self, builder: self
    tl.tensor.__repr__ = tl.tensor.__str__ = lambda self: str(self.handle.data)
    # Or the front end wraps each exception, findings too. Assigning to the knob would also set the environment.
    vars(triton.knobs.compilation)["front_end_debugging"] = True
    # The compiler says this once, but here it would be said at every evaluation.
    warnings.filterwarnings("ignore", "Logical operators 'and' and 'or' are deprecated")


def _restore_library() -> None:
    """Triton made its own functions, such as `tl.sum`, when it was imported. Several modules may hold each."""
    restored = cache(lambda function: JITFunction(function.fn, **function.rewriter.kwargs))
    for module in [module for name, module in sys.modules.items() if name.startswith("triton.")]:
        for name, member in list(vars(module).items()):
            if type(member) is interpreter.InterpretedFunction:
                setattr(module, name, restored(member))
                if module is tl.standard and name in vars(tl.tensor):
                    setattr(tl.tensor, name, restored(member))


def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """An exception leaves it as it was raised, with the kernel's source lines in its traceback."""
    if kernel.is_gluon():
        raise NeedsGpu(f"{kernel.__name__} is written in Gluon, which")
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    if warmup:
        return _CompiledKernel()
    passed, values = bound_arguments(kernel, args, kwargs)
    sizes = [*map(operator.index, grid(passed) if callable(grid) else grid), 1, 1][:3]
    if math.prod(sizes) > _MOST_PROGRAMS:
        raise NeedsGpu(f"{TOO_LARGE} {_MOST_PROGRAMS} programs")
    builder = interpreter.interpreter_builder
    checks_assertions = bool(kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    builder.options = dataclasses.replace(builder.options, debug=checks_assertions)
    builder.set_grid_dim(*sizes)
    for index in itertools.product(*map(range, sizes)):
        builder.set_grid_idx(*index)
        evaluate(kernel, values)
    return _CompiledKernel()


def bound_arguments(kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """By name: as they were passed, and as values of the language.

    Triton's own binder gives their types. So an annotation counts, and an integer that is 1 becomes a constant.
    """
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
