"""Reductions, scans and `tl.map_elementwise`: the operations that take a function of scalars."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.interpreter.evaluation import NotOneValue, evaluate, semantic
from moeverify.interpreter.floats import Array, handle_of, values_of

# Triton's own combining functions, as numpy's. With these, bf16 is summed in fp32 and rounded once.
_UFUNCS: dict[str, Any] = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_xor_combine": np.bitwise_xor,
    "_or_combine": np.bitwise_or,
}

# From one array of raw elements for each parameter, to one for each result.
_Combine = Callable[[list[Array]], list[Array]]


def install(architecture: Architecture) -> None:
    for function in (reduce, associative_scan, map_elementwise):
        for owner in (tl, tl.core, tl.tensor):
            if hasattr(owner, function.__name__):
                setattr(owner, function.__name__, tl.core.builtin(function))


def reduce(
    input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, _semantic: Any = None, _generator: Any = None
) -> Any:
    operands, axis = _operands(input), tl.core._unwrap_if_constexpr(axis)
    shape, name = operands[0].handle.data.shape, _library_name(combine_fn)
    if ufunc := _UFUNCS.get(name):
        results = [handle_of(ufunc.reduce(values_of(operands[0].handle), axis), operands[0].dtype).data]
    elif name.startswith(("_argmax_combine", "_argmin_combine")) and axis is not None:
        results = _first_extreme(operands, axis, np.fmax if "max" in name else np.fmin)
    else:
        lines = [_lines(operand.handle.data, axis) for operand in operands]
        results = _folded(lines, _combiner(combine_fn, operands))
    kept = [1 if axis is None or index == axis % len(shape) else size for index, size in enumerate(shape)]
    dropped = [] if axis is None else [size for index, size in enumerate(shape) if index != axis % len(shape)]
    return _results(input, results, kept if keep_dims else dropped)


def associative_scan(
    input: Any, axis: Any, combine_fn: Any, reverse: Any = False, _semantic: Any = None, _generator: Any = None
) -> Any:
    operands, axis = _operands(input), tl.core._unwrap_if_constexpr(axis)
    order = slice(None, None, -1 if reverse else 1)
    lines = [_lines(operand.handle.data, axis)[order] for operand in operands]
    if ufunc := _UFUNCS.get(_library_name(combine_fn)):
        dtype = operands[0].dtype
        lines = [handle_of(ufunc.accumulate(values_of(interpreter.TensorHandle(lines[0], dtype))), dtype).data]
    else:
        lines = _scanned(lines, _combiner(combine_fn, operands))
    return _results(input, [np.moveaxis(line[order], 0, axis) for line in lines], operands[0].handle.data.shape)


def map_elementwise(scalar_fn: Any, *args: Any, pack: Any = 1, _semantic: Any = None, _generator: Any = None) -> Any:
    pack = tl.core._unwrap_if_constexpr(pack)
    arrays = np.broadcast_arrays(*(operand.handle.data for operand in args))
    # The function takes `pack` neighbours of its first operand, then as many of its second, and returns likewise.
    columns = [column for array in arrays for column in array.reshape(-1, pack).T]
    returned = _applied(scalar_fn, [operand.handle.dtype for operand in args for _ in range(pack)], columns)
    shape = arrays[0].shape if any(operand.type.is_block() for operand in args) else ()
    results = [
        _tensor(np.stack([column.data for column in returned[first : first + pack]], -1), returned[first].dtype, shape)
        for first in range(0, len(returned), pack)
    ]
    return results[0] if len(returned) == 1 else tl.tuple(results)


def _operands(input: Any) -> list[Any]:
    return [input] if isinstance(input, tl.tensor) else list(input)


def _results(input: Any, arrays: list[Array], shape: Sequence[int]) -> Any:
    results = [_tensor(array, operand.dtype, shape) for array, operand in zip(arrays, _operands(input), strict=True)]
    return results[0] if isinstance(input, tl.tensor) else tl.tuple(results)


def _tensor(elements: Array, dtype: Any, shape: Sequence[int]) -> Any:
    handle = interpreter.TensorHandle(np.reshape(elements, shape or 1), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)


def _library_name(function: Any) -> str:
    function = tl.core._unwrap_if_constexpr(function)
    return str(function.__name__) if function.__module__ == tl.standard.__name__ else ""


def _lines(elements: Array, axis: int | None) -> Array:
    """With the axis to combine along first."""
    return elements.reshape(-1) if axis is None else np.moveaxis(elements, axis, 0)


def _first_extreme(operands: list[Any], axis: int, extreme: Any) -> list[Array]:
    """A NaN wins only in a line that holds nothing else."""
    values = values_of(operands[0].handle)
    places = np.argmax(values == extreme.reduce(values, axis, keepdims=True), axis, keepdims=True)
    return [np.take_along_axis(operand.handle.data, places, axis) for operand in operands]


def _folded(lines: list[Array], combine: _Combine) -> list[Array]:
    """Neighbours are combined in pairs, until one is left. Every axis is a power of two long."""
    while len(lines[0]) > 1:
        lines = combine([line[0::2] for line in lines] + [line[1::2] for line in lines])
    return lines


def _scanned(lines: list[Array], combine: _Combine) -> list[Array]:
    """Each round doubles how far back an element has been combined."""
    reach = 1
    while reach < len(lines[0]):
        tails = combine([line[:-reach] for line in lines] + [line[reach:] for line in lines])
        lines = [np.concatenate((line[:reach], tail)) for line, tail in zip(lines, tails, strict=True)]
        reach *= 2
    return lines


def _combiner(function: Any, operands: list[Any]) -> _Combine:
    apply = partial(_applied, function, [operand.dtype for operand in operands] * 2)
    return lambda arrays: [handle.data for handle in apply(arrays)]


def _applied(function: Any, dtypes: list[Any], arrays: list[Array]) -> list[Any]:
    """The handles of a scalar function's results, at every position of arrays that have one shape."""
    function = tl.core._unwrap_if_constexpr(function)

    def call(parts: list[Array]) -> list[Any]:
        # These scalars hold many elements, which numpy computes all at once.
        scalars = map(tl.tensor, map(interpreter.TensorHandle, parts, dtypes), dtypes)
        result = evaluate(function, dict(zip(function.arg_names, scalars, strict=True)))
        return [semantic.to_tensor(item) for item in (result if isinstance(result, tl.tuple) else [result])]

    flat = [array.reshape(-1) for array in arrays]
    try:
        results = [(np.broadcast_to(result.handle.data, flat[0].shape), result.dtype) for result in call(flat)]
    except NotOneValue:  # It branches on its arguments.
        calls = [call([array[index : index + 1] for array in flat]) for index in range(len(flat[0]))]
        results = [
            (np.concatenate([item.handle.data for item in items]), items[0].dtype) for items in zip(*calls, strict=True)
        ]
    return [interpreter.TensorHandle(elements.reshape(arrays[0].shape), dtype) for elements, dtype in results]
