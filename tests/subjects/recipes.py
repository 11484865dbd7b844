"""Prints as JSON how many operations gave a value, and those where a recipe and Triton's front end disagree."""

import json
import math

from moeverify import interpreter
from moeverify.architectures import architecture

assert interpreter.start(architecture("gfx950")) == []

import numpy as np  # noqa: E402
import triton.language as tl  # noqa: E402

from moeverify.interpreter.evaluation import semantic  # noqa: E402
from moeverify.interpreter.floats import handle_of  # noqa: E402
from moeverify.interpreter.shortcuts import _OPERATORS  # noqa: E402

DTYPES = (tl.int1, tl.uint8, tl.int32, tl.int64, tl.bfloat16, tl.float32, tl.pointer_type(tl.float16))
# Python takes several of these for equal.
CONSTANTS = [tl.constexpr(value) for value in (0, 0.0, -0.0, 1, True, 1.0, -3, 1 << 31, math.nan)]
ALL, NEW = tl.slice(None, None, None), tl.constexpr(None)
INDICES = (NEW, tl.tuple([ALL, NEW]), tl.tuple([NEW, ALL]), tl.constexpr(0))


def tensors(seed):
    draw = np.random.default_rng(seed)
    return [
        tl.tensor(handle_of(draw.integers(-5, 6, shape or 1), dtype), tl.block_type(dtype, shape) if shape else dtype)
        for dtype in DTYPES
        for shape in ([], [4])
    ]


def further_arguments(name, operands):
    if name == "to":
        options = ({}, {"bitcast": True}, {"bitcast": False}, {"fp_downcast_rounding": tl.constexpr("rtz")})
        return [((dtype,), named) for dtype in (*DTYPES, tl.float8e4nv) for named in options]
    if name in ("__neg__", "__invert__"):
        return [((), {})]
    return [((other,), {}) for other in (INDICES if name == "__getitem__" else (*operands, *CONSTANTS))]


def outcome(method, *arguments, **named):
    try:
        result = method(*arguments, **named, _semantic=semantic)
    except Exception as error:
        return repr(error)
    data = result.handle.data
    return result.type.name, result.handle.dtype.name, data.dtype, data.shape, data.tobytes()


computed, different = 0, []
for name in _OPERATORS:
    method = getattr(tl.tensor, name)
    # The first round writes the recipes, some from one tensor on both sides. The second follows them on other values.
    for lefts, rights in ([tensors(0)] * 2, [tensors(1), tensors(2)]):
        for left in lefts:
            for rest, named in further_arguments(name, rights):
                expected = outcome(method.__wrapped__, left, *rest, **named)
                computed += not isinstance(expected, str)
                if outcome(method, left, *rest, **named) != expected:
                    different.append(f"{left.type} {name} {rest} {named}")
print(json.dumps({"computed": computed, "different": different}))
