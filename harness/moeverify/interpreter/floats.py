"""The formats that the interpreter holds as raw bits."""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from moeverify.hooks.refusals import NeedsGpu

Array = NDArray[Any]

_NARROW = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
# Nearly every operation is on one of these, which numpy holds as they are.
_PLAIN = {
    name: interpreter._get_np_dtype(tl.dtype(name))
    for name in (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, "fp16", "fp32", "fp64")
}


def is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in _NARROW


def values_of(handle: Any) -> Array:
    data: Array = handle.data
    name = handle.dtype.scalar.name
    if name in _PLAIN:
        return data
    _refuse_unknown(handle.dtype)
    return data.view(_NARROW[name]).astype(np.float32) if name in _NARROW else data


def handle_of(values: Array, dtype: Any, toward_zero: bool = False) -> Any:
    """Round to `dtype`, to nearest even unless told otherwise. FP8 saturates, as it does on GPUs."""
    dtype = dtype.scalar
    if dtype.name in _PLAIN and not toward_zero:
        return interpreter.TensorHandle(np.asarray(values, _PLAIN[dtype.name]), dtype)
    storage = interpreter._get_np_dtype(dtype)
    _refuse_unknown(dtype)
    if dtype.name not in _NARROW and not toward_zero:
        return interpreter.TensorHandle(np.asarray(values, storage), dtype)
    stored = _NARROW.get(dtype.name, storage)
    if dtype.is_fp8():
        largest = float(ml_dtypes.finfo(stored).max)
        values = np.clip(values, -largest, largest)
    if is_narrow(dtype) and values.dtype.kind != "f":
        values = values.astype(np.float64)
    rounded = np.asarray(values).astype(stored)
    if toward_zero:
        overshot = np.abs(rounded.astype(np.float64)) > np.abs(values)
        bits = rounded.view(f"u{storage.itemsize}") - overshot
        # In the FNUZ formats, the code of -0 is NaN.
        rounded = np.where(overshot & np.isnan(bits.view(stored)), 0, bits).astype(bits.dtype)
    return interpreter.TensorHandle(rounded.view(storage), dtype)


def _refuse_unknown(dtype: Any) -> None:
    if dtype.scalar.is_fp8e4b15():
        raise NeedsGpu("tl.float8e4b15")
