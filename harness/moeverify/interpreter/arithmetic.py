"""Repairs to constants, casts, arithmetic, products and atomics, above all on bf16 and FP8."""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.hooks.patching import wraps_attribute
from moeverify.interpreter.floats import Array, handle_of, is_narrow, values_of

_Builder = interpreter.InterpreterBuilder
_ir = interpreter._ir
_TF32_MASK = np.uint32(0xFFFFE000)


def install(architecture: Architecture) -> None:
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    builder.options = dataclasses.replace(
        builder.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions
    )
    builder.module_map = {}
    np.seterr(all="ignore")
    _repair_casts()
    _repair_elementwise()
    _repair_integers()
    _repair_histogram(architecture)
    _repair_products(architecture.tf32_by_default)
    _repair_atomics()


def _repair_casts() -> None:
    def cast(self: Any, source: Any, dtype: Any) -> Any:
        return handle_of(values_of(source), dtype)

    def convert(self: Any, source: Any, dtype: Any, rounding: Any) -> Any:
        return handle_of(values_of(source), dtype, toward_zero=rounding == _ir.ROUNDING_MODE.RTZ)

    _Builder.cast_impl = cast
    _Builder.create_fp_to_fp = convert
    _Builder.get_bf16 = lambda self, value: handle_of(np.array([value], np.float64), tl.bfloat16)


def _repair_elementwise() -> None:
    def apply(self: Any, *arguments: Any) -> Any:
        *operands, function = arguments
        result = function(*map(values_of, operands))
        # Stock Triton labels a comparison with its operands' type, and lets numpy choose the type of some results.
        return handle_of(result, tl.int1 if result.dtype == np.bool_ else operands[0].dtype)

    def select(self: Any, condition: Any, x: Any, y: Any) -> Any:
        return interpreter.TensorHandle(np.where(condition.data, x.data, y.data), y.dtype.scalar)

    def fma(self: Any, x: Any, y: Any, z: Any) -> Any:
        return handle_of(values_of(x).astype(np.float64) * values_of(y) + values_of(z), z.dtype)

    def clamp(self: Any, x: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        if propagate_nan == _ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(x, low), high)
        return self.create_minimumf(self.create_maximumf(x, low), high)

    _Builder.unary_op = _Builder.binary_op = apply
    _Builder.create_select = select
    _Builder.create_fma = fma
    _Builder.create_clampf = clamp
    _Builder.create_minnumf = lambda self, x, y: self.binary_op(x, y, np.fmin)
    _Builder.create_maxnumf = lambda self, x, y: self.binary_op(x, y, np.fmax)


def _repair_integers() -> None:
    def constant(dtype: Any) -> Any:
        # The compiler keeps the low bits of a constant that does not fit, where numpy raises.
        return lambda self, value: handle_of(np.array([int(value) % 2**64], np.uint64), dtype)

    for name in (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES):
        setattr(_Builder, f"get_{name}", constant(tl.dtype(name)))
    _Builder.get_all_ones_value = lambda self, dtype: constant(dtype)(self, -1)

    @wraps_attribute(_Builder, "create_add", "create_sub")
    def add(original: Any, self: Any, x: Any, y: Any) -> Any:
        # One bit wraps like any other width. For numpy, True + True is True.
        return self.create_xor(x, y) if x.dtype.scalar.is_bool() else original(self, x, y)

    def high_half(self: Any, x: Any, y: Any) -> Any:
        unsigned = f"u{x.data.itemsize}"
        product = x.data.view(unsigned).astype(object) * y.data.view(unsigned).astype(object)
        return handle_of((product >> 8 * x.data.itemsize).astype(unsigned), x.dtype)

    _Builder.create_umulhi = high_half


def _repair_histogram(architecture: Architecture) -> None:
    def histogram(self: Any, values: Any, bins: int, mask: Any) -> Any:
        indices = values.data.astype(np.int64)
        if architecture.is_amd:  # Its code has at least a bin for each lane, and reads only the bits that name one.
            indices %= max(bins, architecture.wave_size)
        counted = (indices >= 0) & (indices < bins) & (True if mask is None else mask.data)
        return handle_of(np.bincount(indices[counted], minlength=bins), tl.int32)

    _Builder.create_histogram = histogram


def _repair_products(has_tf32: bool) -> None:
    def dot(self: Any, a: Any, b: Any, total: Any, precision: Any, imprecise_terms: Any) -> Any:
        left, right = values_of(a), values_of(b)
        if has_tf32 and precision == _ir.INPUT_PRECISION.TF32 and a.dtype == tl.float32:
            left, right = ((side.view(np.uint32) & _TF32_MASK).view(np.float32) for side in (left, right))
        # In fp32, BLAS rounds equal rows differently, and a kernel that stores one row twice would seem to race.
        working = np.float64 if total.dtype.is_floating() else total.data.dtype
        return handle_of(left.astype(working) @ right.astype(working) + values_of(total), total.dtype)

    def dot_scaled(self: Any, *arguments: Any) -> Any:
        a, a_scale, a_format, b, b_scale, b_format, _, a_packed_along_k, b_packed_along_k, total = arguments
        left = _scaled(values_of(a), a_scale, a_format, a_packed_along_k)
        right = _scaled(values_of(b).swapaxes(-1, -2), b_scale, b_format, b_packed_along_k)
        return handle_of(left @ right.swapaxes(-1, -2) + total.data, tl.float32)

    _Builder.create_dot = dot
    _Builder.create_dot_scaled = dot_scaled


def _scaled(rows: Array, scale: Any, element_format: Any, packed_along_k: bool) -> Array:
    """One side of dot_scaled, as float64 [rows, K]."""
    if element_format == _ir.ScaleDotElemTypeTY.E2M1:
        packed = rows if packed_along_k else rows.swapaxes(-1, -2)
        codes = np.stack((packed & 0xF, packed >> 4), axis=-1).reshape(*packed.shape[:-1], -1)
        rows = codes.view(ml_dtypes.float4_e2m1fn)
        rows = rows if packed_along_k else rows.swapaxes(-1, -2)
    values = rows.astype(np.float64)
    if scale is None:
        return values
    factors = scale.data.view(ml_dtypes.float8_e8m0fnu) if scale.dtype.is_int() else values_of(scale)
    scaled: Array = values * factors.astype(np.float64).repeat(values.shape[-1] // factors.shape[-1], axis=-1)
    return scaled


def _repair_atomics() -> None:
    @wraps_attribute(_Builder, "create_atomic_rmw")
    def atomic(original: Any, self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
        if operation != _ir.ATOMIC_OP.FADD or not is_narrow(value.dtype):
            return original(self, operation, pointers, value, mask, *order)
        addresses, pending = pointers.data, np.broadcast_to(mask.data, pointers.data.shape).copy()
        before = np.zeros(addresses.shape, value.data.dtype)
        while pending.any():
            # Lanes that share an address take turns.
            turn = np.zeros(addresses.shape, np.bool_)
            turn.flat[np.flatnonzero(pending)[np.unique(addresses[pending], return_index=True)[1]]] = True
            before = interpreter._interpreter.load(addresses, turn, before, before.dtype)
            total = self.create_fadd(interpreter.TensorHandle(before, value.dtype), value)
            interpreter._interpreter.store(addresses, total.data, turn)
            pending &= ~turn
        return interpreter.TensorHandle(before, value.dtype)
