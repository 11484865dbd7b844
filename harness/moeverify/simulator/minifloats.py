"""Decoding conversions to and from FP8, BF8 and FP4, with or without a scale.

A `scalef32` operand is an fp32 of which only the exponent counts. Widening multiplies by it, and narrowing divides.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from moeverify.simulator.assembly import Instruction, Operand
from moeverify.simulator.floats import narrowed
from moeverify.simulator.operands import TYPES, Field, Read, reader, registers, writer
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import Array, Decoder, Step, Waves

BITS = {"fp8": 8, "bf8": 8, "fp4": 4}
# What each E8M0 byte means.
SCALES = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


@cache
def values_of(dtype: Any) -> Array:
    """By code, as float64."""
    codes: Array = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    return codes.astype(np.float64)


def _scale_reader(operand: Operand | None) -> Read:
    if operand is None:
        return lambda _: np.ones((1, 1))
    read = reader(operand, "u32")
    return lambda waves: SCALES[(read(waves) >> 23) & 255]


def _words(operand: Operand) -> list[Operand]:
    """Each of its registers as an operand."""
    return [replace(operand, first=operand.first + n, count=1) for n in range(operand.count)] or [operand]


def _elements_reader(operand: Operand, kind: str) -> list[Read]:
    fields = [Field(0, 32)] if kind == "f32" else [Field(0, 16), Field(16, 16)]
    return [reader(word, kind, field) for word in _words(operand) for field in fields]


def _put_elements(waves: Waves, first: int, kind: str, elements: list[Array]) -> None:
    if kind != "f32" and waves.saturates.any():  # A scale can take a value past the range of a 16-bit float.
        largest = float(ml_dtypes.finfo(TYPES[kind]).max)
        elements = [np.where(waves.saturates & np.isfinite(a), a.clip(-largest, largest), a) for a in elements]
    bits = [narrowed(values, kind).view(f"u{TYPES[kind].itemsize}").astype(np.uint32) for values in elements]
    words = bits if kind == "f32" else [low | (high << 16) for low, high in zip(bits[::2], bits[1::2], strict=True)]
    for n, word in enumerate(words):
        waves.set_vector(first + n, word)


def _source_shift(instruction: Instruction, source: Operand, bits: int) -> int:
    """Where in its register a source of so many bits lies. Each encoding says that in its own way."""
    if instruction.take("sdwa"):
        part, _, number = instruction.take("src0_sel", "DWORD").partition("_")
        return {"BYTE": 8, "WORD": 16, "DWORD": 0}[part] * int(number or 0)
    selected = [*instruction.take("op_sel", []), 0, 0]
    if bits == 16:
        return 0 if source.half is not None else 16 * int(selected[0])
    return 8 * int(instruction.take("byte_sel", selected[0] + 2 * selected[1]))


def _decode_widening(narrow: str, wide: str, count: int, is_scaled: bool, instruction: Instruction) -> Step:
    destination, source, *scale = instruction.expect(2 + is_scaled)
    first = registers(destination, count=max(1, count * TYPES[wide].itemsize // 4)).start
    bits, table = BITS[narrow], values_of(instruction.chip.minifloat(narrow))
    read, read_scale = reader(source, "u32"), _scale_reader(scale[0] if scale else None)
    shift = _source_shift(instruction, source, bits * count)

    def step(waves: Waves) -> None:
        word, factor = read(waves), read_scale(waves)
        codes = [(word >> (shift + bits * n)) & (2**bits - 1) for n in range(count)]
        _put_elements(waves, first, wide, [table[code] * factor for code in codes])

    return step


def _decode_widening_eight(narrow: str, wide: str, instruction: Instruction) -> Step:
    """Its scale is an E8M0 byte, and both halves of the wave take theirs from the lower half's lanes."""
    destination, source, scale = instruction.expect(3)
    first = registers(destination, count=2 * TYPES[wide].itemsize).start
    bits, table = BITS[narrow], values_of(instruction.chip.minifloat(narrow))
    reads, read_scale = [reader(word, "u32") for word in _words(source)], reader(scale, "u32")
    selection, lane = instruction.take("scale_sel", 0), np.arange(32, dtype=np.uint32)
    if (bits, selection) not in ((8, 0), (8, 8), (4, 0)):
        raise Unsupported(f"the modifier scale_sel:{selection} of {instruction.opcode}")
    shift = np.uint32(0) if (bits, selection) == (8, 0) else 8 * (lane // 16)

    def step(waves: Waves) -> None:
        factor = SCALES[(waves.widened(read_scale(waves))[:, lane % 16] >> shift) & 255]
        codes = [(word >> n) & (2**bits - 1) for word in (read(waves) for read in reads) for n in range(0, 32, bits)]
        _put_elements(waves, first, wide, [table[code] * factor for code in codes])

    return step


def _codes(waves: Waves, values: Array, narrow: str, is_scaled: bool) -> Array:
    """An overflow gives NaN or Inf, but the largest value in the saturating mode, and always in FP4."""
    dtype = waves.chip.minifloat(narrow)
    largest = float(ml_dtypes.finfo(dtype).max)
    if narrow == "fp4":
        values = np.where(np.isnan(values), 0, values.clip(-largest, largest))
    else:
        saturated = values.clip(-largest, largest)
        if is_scaled and not waves.chip.is_gfx9:  # By gfx1250's manual, an Inf then becomes NaN, even in BF8.
            saturated = np.where(np.isinf(values), np.nan, saturated)
        values = np.where(waves.saturates, saturated, values)
    return values.astype(np.float32).astype(dtype).view(np.uint8).astype(np.uint32)


def _decode_narrowing(wide: str, narrow: str, count: int, is_scaled: bool, instruction: Instruction) -> Step:
    destination, *sources = instruction.expect(2 + (wide == "f32" and count == 2) + is_scaled)
    read_scale = _scale_reader(sources.pop() if is_scaled else None)
    reads, bits = [read for source in sources for read in _elements_reader(source, wide)], BITS[narrow]
    if count == 2:
        selected = [*instruction.take("op_sel", [0] * 4)]
        place = selected[-1] if bits == 8 else selected[-2] + 2 * selected[-1]
        writes = [writer(destination, "u32", Field(2 * bits * place, 2 * bits), keeps_rest=True)]
    else:
        writes = [writer(word, "u32") for word in _words(destination)]

    def step(waves: Waves) -> None:
        factor = read_scale(waves)
        codes = [_codes(waves, read(waves).astype(np.float64) / factor, narrow, is_scaled) for read in reads]
        per_word = count // len(writes)
        for n, write in enumerate(writes):
            word = codes[n * per_word]
            for place in range(1, per_word):
                word = word | (codes[n * per_word + place] << (bits * place))
            write(waves, word)

    return step


DECODERS: dict[str, Decoder] = {}
for _narrow in ("fp8", "bf8"):
    DECODERS |= {
        f"v_cvt_f32_{_narrow}": partial(_decode_widening, _narrow, "f32", 1, False),
        f"v_cvt_scalef32_f32_{_narrow}": partial(_decode_widening, _narrow, "f32", 1, True),
    }
    for _wide in ("f32", "f16"):
        DECODERS |= {
            f"v_cvt_pk_{_wide}_{_narrow}": partial(_decode_widening, _narrow, _wide, 2, False),
            f"v_cvt_pk_{_narrow}_{_wide}": partial(_decode_narrowing, _wide, _narrow, 2, False),
        }
for _narrow in BITS:
    for _wide in ("f32", "f16", "bf16"):
        DECODERS |= {
            f"v_cvt_scalef32_pk_{_wide}_{_narrow}": partial(_decode_widening, _narrow, _wide, 2, True),
            f"v_cvt_scalef32_pk_{_narrow}_{_wide}": partial(_decode_narrowing, _wide, _narrow, 2, True),
            f"v_cvt_scale_pk8_{_wide}_{_narrow}": partial(_decode_widening_eight, _narrow, _wide),
            f"v_cvt_scalef32_pk8_{_narrow}_{_wide}": partial(_decode_narrowing, _wide, _narrow, 8, True),
        }
