"""Checks on what a kernel promises. The compiler believes a hint, and would emit misaligned or dead code."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.interpreter.source import current_line
from moeverify.outcome import Finding, Status


class FalseHint(Exception):
    pass


def install(architecture: Architecture) -> None:
    semantic, builder = tl.semantic.TritonSemantic, interpreter.InterpreterBuilder
    semantic.multiple_of = _check_multiple
    semantic.max_contiguous = semantic.max_constancy = lambda self, input, values: input
    builder.create_assume = _check_assumption
    builder.create_assert = _check_assertion


def _check_assumption(builder: Any, condition: Any) -> None:
    if not condition.data.all():
        raise FalseHint("tl.assume promises something that is false")


def _check_assertion(builder: Any, condition: Any, message: str) -> None:
    """As on a GPU, it is reached only under Triton's `debug` option."""
    if not condition.data.all():
        raise Finding(Status.ERROR, f"{current_line()}: an assertion fails" + (f": {message}" if message else ""))


def _check_multiple(semantic: Any, input: Any, divisors: list[int]) -> Any:
    if len(divisors) != max(1, len(input.shape)):
        raise ValueError("tl.multiple_of takes one value for each axis")
    data = input.handle.data.astype(np.int64)
    step = max(1, input.dtype.element_ty.primitive_bitwidth // 8) if input.dtype.is_ptr() else 1
    for axis, divisor in enumerate(divisors):
        starts = _run_starts(data, axis, step) if input.type.is_block() else data
        if (starts % divisor).any():
            what = "an address" if input.dtype.is_ptr() else int(starts[starts % divisor != 0][0])
            raise FalseHint(f"tl.multiple_of promises a multiple of {divisor}, but {what} is not one")
    return input


def _run_starts(data: Any, axis: int, step: int) -> Any:
    """The first value of each line that is contiguous along this axis. Only those become wide accesses."""
    lines = np.moveaxis(data, axis, -1).reshape(-1, data.shape[axis])
    return lines[(np.diff(lines) == step).all(-1) & (lines.shape[1] > 1), 0]
