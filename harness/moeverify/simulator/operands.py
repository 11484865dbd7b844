"""Reading and writing an operand as a value of some type, in all lanes of all waves.

Types have the names that opcodes use, such as `u32` and `bf16`. A `mask` is a flag for each lane.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from moeverify.simulator.assembly import Operand
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import Array, Waves

Read = Callable[[Waves], Array]
Write = Callable[[Waves, Array], None]

TYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "uif" for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
# Integers that an instruction holds without a literal.
INLINE_INTEGERS = range(-16, 65)
# The sizes of such floats. The last two are 1 / 2π, as it is written for 32 bits and for 64.
_INLINE_FLOATS = (0.0, 0.5, 1.0, 2.0, 4.0, 0.15915494, 0.15915494309189532)


class Field(NamedTuple):
    """Some of a register's bits."""

    shift: int
    width: int


WHOLE = Field(0, 32)
HALVES = (Field(0, 16), Field(16, 16))
BYTES = tuple(Field(8 * n, 8) for n in range(4))


def refusal(operand: Operand) -> Unsupported:
    return Unsupported(f"`{operand.text}` as this operand")


def registers(operand: Operand, kind: str = "vector", count: int | None = None) -> slice:
    """For an instruction that takes its registers' bits as they are."""
    if operand.kind != kind or operand.is_modified or operand.half is not None or count not in (None, operand.count):
        raise refusal(operand)
    return slice(operand.first, operand.first + operand.count)


def reader(operand: Operand, kind: str, field: Field = WHOLE) -> Read:
    if kind == "mask":
        return _mask_reader(operand)
    dtype = TYPES[kind]
    if operand.half is not None:
        field = HALVES[operand.half]
    read = _bits_reader(operand, kind)
    if field != WHOLE:
        read = _field_reader(read, field, operand.sign_extended)
    if dtype.itemsize == 2:
        read = _then(read, lambda words: words.astype(np.uint16))
    # These act on the sign bit, whatever the type.
    sign = np.array(1 << (8 * dtype.itemsize - 1), f"u{dtype.itemsize}")
    if operand.absolute:
        read = _then(read, lambda bits: bits & ~sign)
    if operand.negated:
        read = _then(read, lambda bits: bits ^ sign)
    return read if dtype.kind == "u" else lambda waves: read(waves).view(dtype)


def _then(read: Read, change: Callable[[Array], Array]) -> Read:
    return lambda waves: change(read(waves))


def _field_reader(read: Read, field: Field, signed: bool) -> Read:
    if signed:
        above = 32 - field.shift - field.width
        return lambda waves: (read(waves).view(np.int32) << above >> (32 - field.width)).view(np.uint32)
    return lambda waves: (read(waves) >> field.shift) & ((1 << field.width) - 1)


def _bits_reader(operand: Operand, kind: str) -> Read:
    """As uint32, or as uint64 for a type of that size."""
    is_wide, first = TYPES[kind].itemsize == 8, operand.first
    if operand.kind == "constant":
        bits = np.full((1, 1), _constant_bits(operand, kind), np.uint64 if is_wide else np.uint32)
        return lambda waves: bits
    if operand.kind not in ("vector", "scalar") or (operand.count != 1 + is_wide and operand.text != "null"):
        raise refusal(operand)
    if operand.kind == "vector":
        return (lambda waves: _joined(waves.vector, first)) if is_wide else lambda waves: waves.vector[first]
    return (lambda waves: _joined(waves.scalar, first)) if is_wide else lambda waves: waves.scalar[first]


def _joined(file: list[Array], first: int) -> Array:
    joined: Array = file[first] | (file[first + 1].astype(np.uint64) << 32)
    return joined


def _constant_bits(operand: Operand, kind: str) -> int:
    """A constant is a bit pattern: 1.0 in an integer instruction is 0x3f800000."""
    value, dtype = operand.value, TYPES[kind]
    if isinstance(value, float):
        if (kind == "bf16" or dtype.itemsize == 8) and abs(value) not in _INLINE_FLOATS:
            # The assembler makes a literal of it, with other bits than an inline constant would have.
            raise refusal(operand)
        # bf16 has no constants of its own. It gets fp32's, whose value is in the high half.
        as_float = dtype if kind == "f16" else np.dtype(f"f{max(4, dtype.itemsize)}")
        return int(np.array(value).astype(as_float).view(f"u{as_float.itemsize}"))
    if dtype.itemsize < 8:
        return value % 2**32
    if kind == "f64" and value not in INLINE_INTEGERS and value < 2**32 and "lit64" not in operand.text:
        return value << 32
    if kind == "i64" and 2**31 <= value < 2**32:
        # A literal of 32 bits would be extended by its sign, and the text does not say how many it has.
        raise refusal(operand)
    return value % 2**64


def _mask_reader(operand: Operand) -> Read:
    if operand.kind == "constant" and operand.value in (0, -1):
        flags = np.full((1, 1), operand.value == -1)
        return lambda waves: flags
    first = registers(operand, "scalar").start
    return lambda waves: waves.mask(first)


def writer(operand: Operand, kind: str, field: Field = WHOLE, keeps_rest: bool = False) -> Write:
    """Values are converted to the type as numpy does, so an integer wraps and a float is rounded to nearest."""
    if operand.kind not in ("vector", "scalar") or operand.is_modified:
        raise refusal(operand)
    first = operand.first
    if kind == "mask":
        return lambda waves, flags: waves.set_mask(first, flags)
    dtype, put = TYPES[kind], Waves.set_vector if operand.kind == "vector" else Waves.set_scalar
    if operand.half is not None:
        field, keeps_rest = HALVES[operand.half], True
    ones = np.uint32(((1 << field.width) - 1) << field.shift)

    def write_pair(waves: Waves, values: Array) -> None:
        bits = values.astype(dtype, copy=False).view(np.uint64)
        put(waves, first, bits.astype(np.uint32))
        put(waves, first + 1, (bits >> 32).astype(np.uint32))

    def write_word(waves: Waves, values: Array) -> None:
        put(waves, first, values.astype(dtype, copy=False).view(np.uint32))

    def write_field(waves: Waves, values: Array) -> None:
        words = (values.astype(dtype, copy=False).view(f"u{dtype.itemsize}").astype(np.uint32) << field.shift) & ones
        put(waves, first, words | (waves.vector[first] & ~ones) if keeps_rest else words)

    if dtype.itemsize == 8:
        return write_pair
    return write_word if dtype.itemsize == 4 and field == WHOLE else write_field
