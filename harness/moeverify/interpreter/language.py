"""Repairs to loops, arguments and launches, which the stock interpreter leaves to Python's own rules."""

import ast
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.interpreter.floats import handle_of
from moeverify.interpreter.patching import wraps_attribute
from moeverify.outcome import Finding, Status

_TYPED_RANGE = "moeverify_typed_range"
# More would take so long that a sound kernel could miss its deadline.
_MOST_PROGRAMS = 20_000


def install(architecture: Architecture) -> None:
    _patch_language_once()
    _type_loop_variables()
    _type_arguments()
    _repair_launches()


def _patch_language_once() -> None:
    """Triton patches `tl` anew at every launch and call, which is slow and would undo the repairs."""

    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    # Methods such as x.floor() forward to the unpatched function, because they are not marked as builtins.
    for name, method in list(vars(tl.tensor).items()):
        if name[0] != "_" and hasattr(method, "__signature__") and name in vars(tl.math):
            setattr(tl.tensor, name, lambda *args, _name=name, **kwargs: getattr(tl.math, _name)(*args, **kwargs))

    @wraps_attribute(tl.dtype, "to_ir")
    def to_ir(original: Any, self: Any, builder: Any) -> Any:
        return self if self.is_fp8() else original(self, builder)

    def static_assert(condition: Any, msg: str = "") -> None:
        if not condition:
            raise CompileTimeAssertionFailure(None, None, msg or "static_assert failed")

    tl.static_assert = tl.core.static_assert = static_assert


def _typed_range(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any) -> Iterator[Any]:
    """A compiled loop's variable is a tensor of its bounds' common type, which wraps and has methods."""
    bounds = (0, arg1) if arg2 is None else (arg1, arg2)
    tensors = [interpreter.interpreter_semantic.to_tensor(bound) for bound in (*bounds, 1 if step is None else step)]
    dtype = tl.int64 if any(tensor.dtype.int_bitwidth == 64 for tensor in tensors) else tl.int32
    for index in range(*tensors):
        yield _scalar(index, dtype)


def _scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(handle_of(np.array([value]), dtype), dtype)


def _type_loop_variables() -> None:
    # Rewriting the loop, unlike shadowing `range`, leaves the host code in the same module alone.
    def visit_for(self: ast.NodeTransformer, node: ast.For) -> ast.AST:
        call = node.iter
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "range":
            call.func.id = _TYPED_RANGE
        return self.generic_visit(node)

    interpreter.ASTTransformer.visit_For = visit_for
    setattr(interpreter, _TYPED_RANGE, _typed_range)  # Kernels are given the interpreter's globals.
    tl.range = tl.core.range = _typed_range


def _type_arguments() -> None:
    @wraps_attribute(interpreter, "_implicit_cvt")
    def convert(original: Any, argument: Any) -> Any:
        if isinstance(argument, bool):
            return _scalar(argument, tl.int1)
        if isinstance(argument, float):
            return _scalar(argument, tl.float32)
        if isinstance(argument, int) and 1 << 31 <= argument < 1 << 32:
            return _scalar(argument, tl.int64)
        return original(argument)


def _repair_launches() -> None:
    # The tensors are on the host already, and copying a sparse storage back onto itself would touch all of it.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda self, *copies: None

    @wraps_attribute(interpreter.InterpretedFunction, "run")
    def run(original: Any, self: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
        def as_tuple(converted: dict[str, Any]) -> tuple[int, ...]:
            # A compiled launch shows the grid function the arguments as they were passed.
            passed = {**converted, **dict(zip(self.arg_names, args, strict=False)), **kwargs}
            sizes = tuple(grid(passed) if callable(grid) else grid)
            if math.prod(sizes) > _MOST_PROGRAMS:
                raise Finding(Status.UNSUPPORTED, f"a launch of over {_MOST_PROGRAMS} programs needs a GPU")
            return sizes

        try:
            return original(self, *args, grid=as_tuple, **kwargs)
        except interpreter.InterpreterError as error:
            cause: BaseException = error
            while isinstance(cause, interpreter.InterpreterError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None
