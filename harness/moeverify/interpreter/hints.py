"""A check on `tl.multiple_of`. The compiler believes it, and would emit misaligned wide accesses."""

import operator
from typing import Any

import numpy as np
import triton.language as tl

from moeverify.architectures import Architecture
from moeverify.interpreter.patching import wraps_attribute


class FalseHint(Exception):
    pass


def install(architecture: Architecture) -> None:
    for module in (tl, tl.core):
        wraps_attribute(module, "multiple_of")(_checked)


def _checked(original: Any, input: Any, values: Any) -> Any:
    hinted = original(input, values)
    if isinstance(input, tl.tensor):
        divisors = values if isinstance(values, list | tuple) else [values]
        data = input.handle.data.astype(np.int64)
        step = max(1, input.dtype.element_ty.primitive_bitwidth // 8) if input.dtype.is_ptr() else 1
        for axis, divisor in enumerate(map(operator.index, divisors)):
            starts = _run_starts(data, axis, step) if input.type.is_block() else data
            if (starts % divisor).any():
                what = "an address" if input.dtype.is_ptr() else int(starts[starts % divisor != 0][0])
                raise FalseHint(f"tl.multiple_of promises a multiple of {divisor}, but {what} is not one")
    return hinted


def _run_starts(data: Any, axis: int, step: int) -> Any:
    """The first value of each line that is contiguous along this axis. Only those become wide accesses."""
    lines = np.moveaxis(data, axis, -1).reshape(-1, data.shape[axis])
    return lines[(np.diff(lines) == step).all(-1) & (lines.shape[1] > 1), 0]
