"""The formats that the interpreter holds as raw bits."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from triton.runtime import interpreter

from moeverify.interpreter.refusals import NeedsGpu

Array = NDArray[Any]

_NARROW = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}


def is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in _NARROW


def values_of(handle: Any) -> Array:
    _refuse_unknown(handle.dtype)
    narrow = _NARROW.get(handle.dtype.scalar.name)
    data: Array = handle.data
    return data if narrow is None else data.view(narrow).astype(np.float32)


def handle_of(values: Array, dtype: Any, toward_zero: bool = False) -> Any:
    """Round to `dtype`, to nearest even unless told otherwise. FP8 saturates, as it does on GPUs."""
    dtype = dtype.scalar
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
