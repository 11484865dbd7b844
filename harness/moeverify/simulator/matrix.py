"""Decoding matrix instructions: gfx9's MFMA, and gfx1250's WMMA. They compute D = A * B' + C, and ignore EXEC.

A wave's lanes fall into groups of one lane for each row. In A and B a lane holds elements of its row, and the groups
take turns along the depth, in runs. In C and D a lane holds elements of its column.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from moeverify.simulator.assembly import Instruction, Operand
from moeverify.simulator.chips import Chip
from moeverify.simulator.matrix_rounding import rounding_of
from moeverify.simulator.minifloats import SCALES, values_of
from moeverify.simulator.operands import Read, reader, refusal, registers
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import Array, Decoder, Step, Waves

_BITS = {"f32": 32, "xf32": 32, "f16": 16, "bf16": 16, "i8": 8, "u8": 8, "fp8": 8, "bf8": 8, "fp4": 4}
_SCALED_BLOCK = 32


@dataclass(frozen=True)
class _Shape:
    rows: int
    depth: int
    # The types of A and B, or None if modifiers give them.
    kinds: tuple[str, str] | None
    is_scaled: bool = False


def _elements(chip: Chip, words: Array, kind: str) -> Array:
    """The last axis goes from registers to their elements, lowest bits first."""
    if kind in ("fp8", "bf8"):
        return values_of(chip.minifloat(kind)).take(words.view(np.uint8))
    if kind == "fp4":
        values, byte = values_of(chip.minifloat(kind)), np.arange(256)
        pairs = np.stack([values[byte & 15], values[byte >> 4]], axis=1)
        return pairs.take(words.view(np.uint8), axis=0).reshape(*words.shape[:-1], -1)
    if kind == "bf16":
        words = words.view(np.uint16).astype(np.uint32) << 16
    if kind == "xf32":
        words = words & 0xFFFFE000
    return words.view({"f16": "f2", "i8": "i1", "u8": "u1"}.get(kind, "f4")).astype(np.float64)


def _run_words(chip: Chip, shape: _Shape, words: int) -> int:
    """How many of a lane's registers hold consecutive elements."""
    return words if chip.is_gfx9 and shape.kinds else min(words, 4)


def _row_order(chip: Chip, rows: int) -> Array:
    """The rows of D, by register and then by group of lanes."""
    groups = chip.lanes // rows
    register, group = np.divmod(np.arange(rows), groups)
    order: Array = 4 * groups * (register // 4) + 4 * group + register % 4 if chip.is_gfx9 else 8 * group + register
    return order


def _kinds(shape: _Shape, instruction: Instruction) -> tuple[str, str]:
    if shape.kinds == ("u8", "u8"):
        a, b, *_ = ("i8" if is_signed else "u8" for is_signed in instruction.take("neg_lo", [0, 0]))
        return a, b
    if shape.kinds:
        return shape.kinds
    known = {0: "fp8", 1: "bf8", 4: "fp4", "MATRIX_FMT_FP8": "fp8", "MATRIX_FMT_BF8": "bf8", "MATRIX_FMT_FP4": "fp4"}
    names = ("cbsz", "blgp") if instruction.chip.is_gfx9 else ("matrix_a_fmt", "matrix_b_fmt")
    first, second = (instruction.take(name, 0) for name in names)
    if first not in known or second not in known:
        raise Unsupported(f"{instruction.opcode} with FP6 operands")
    return known[first], known[second]


@dataclass(frozen=True)
class _Scale:
    """Where an operand's E8M0 scales are."""

    read: Read
    # A byte of the register on gfx9, and a half of the wave on gfx1250.
    place: int

    def factors(self, waves: Waves, words: Array, rows: int) -> Array:
        """As [wave, row, block]."""
        by_group = waves.full(words).reshape(len(waves.ids), -1, rows)
        if waves.chip.is_gfx9:
            return SCALES.take((by_group >> (8 * self.place)) & 255).transpose(0, 2, 1)
        return SCALES.take(np.ascontiguousarray(by_group[:, self.place])[..., None].view(np.uint8))


def _scales(instruction: Instruction, operands: list[Operand]) -> list[_Scale]:
    if instruction.chip.is_gfx9:
        low, high = (instruction.take(name, [0, 0]) for name in ("op_sel", "op_sel_hi"))
        places = [low[n] + 2 * high[n] for n in range(2)]
    else:
        places = [instruction.take(f"matrix_{name}_scale") == "MATRIX_SCALE_ROW1" for name in "ab"]
    return [_Scale(_scale_bytes(instruction.chip, a), int(place)) for a, place in zip(operands, places, strict=True)]


def _scale_bytes(chip: Chip, operand: Operand) -> Read:
    """A scale that is not in a vector register is one for all: an fp32's exponent on gfx9, and a byte on gfx1250."""
    read = reader(operand, "u32")
    if operand.kind == "vector":
        return read
    if operand.kind == "constant" and not chip.is_gfx9:
        if operand.value != 0:
            raise refusal(operand)
        read = reader(Operand("127", "constant", value=127), "u32")  # This constant means 1.
    shift = 23 if chip.is_gfx9 else 0
    return lambda waves: ((read(waves) >> shift) & 255) * np.uint32(0x01010101)


def _decode(shape: _Shape, instruction: Instruction) -> Step:
    chip, rows = instruction.chip, shape.rows
    d, a, b, c, *scale_operands = instruction.expect(6 if shape.is_scaled else 4)
    kinds = _kinds(shape, instruction)
    scales = _scales(instruction, scale_operands) if shape.is_scaled else [None, None]
    instruction.ignore("matrix_a_reuse", "matrix_b_reuse")
    rounding, groups = rounding_of(chip.name, kinds[0]), chip.lanes // rows
    is_integer = kinds[0] in ("i8", "u8")

    def operand_reader(operand: Operand, kind: str, scale: _Scale | None, order: Array | None) -> Any:
        count = shape.depth // groups * _BITS[kind] // 32
        held, run = registers(operand, count=count), _run_words(chip, shape, count)
        key = (operand.first, shape, kind, scale and scale.place, order is None)

        def prepare(waves: Waves, words: list[Array]) -> Any:
            by_lane = waves.stacked(words[:count]).reshape(-1, groups, rows, count // run, run)
            by_row = by_lane.transpose(0, 2, 3, 1, 4)
            by_row = np.ascontiguousarray(by_row if order is None else by_row[:, order])
            values = _elements(chip, by_row.reshape(len(by_row), rows, -1), kind)
            if scale:
                factors = scale.factors(waves, words[-1], rows)
                blocks = values.reshape(len(values), rows, -1, _SCALED_BLOCK)
                blocks *= (factors if order is None else factors[:, order])[..., None]
            return rounding.prepared(values, kind)

        return lambda waves: waves.derived(
            key, waves.vector[held] + ([scale.read(waves)] if scale else []), partial(prepare, waves)
        )

    # With A's rows in this order, the product comes out as D's registers.
    read_a = operand_reader(a, kinds[0], scales[0], _row_order(chip, rows))
    read_b = operand_reader(b, kinds[1], scales[1], None)
    written = registers(d, count=rows // groups)
    read_c, read_d = _sums_reader(c, rows), _sums_reader(d, rows)

    def step(waves: Waves) -> None:
        if is_integer:
            products = read_a(waves) @ read_b(waves).transpose(0, 2, 1)
            words = products.astype(np.int32).view(np.uint32) + read_c(waves)
        else:
            words = rounding.accumulate(read_a(waves), read_b(waves), read_c(waves).view(np.float32)).view(np.uint32)
        if waves.active is not None:
            words = np.where(waves.active[..., None], words, read_d(waves))
        waves.vector[written] = words.reshape(len(words), -1, chip.lanes).swapaxes(0, 1)
        waves.remember(("sums", written.start, rows), waves.vector[written], words)
        waves.outcome.counters.matrix_flops += 2 * rows * rows * shape.depth * int(np.count_nonzero(waves.running))

    return step


def _sums_reader(operand: Operand, rows: int) -> Read:
    """C's bits as [wave, row in register order, column]."""
    if operand.kind == "constant":
        constant = reader(operand, "u32")
        return lambda waves: constant(waves)[None]
    held = registers(operand)

    def stack(waves: Waves, words: list[Array]) -> Array:
        return np.stack([waves.full(word) for word in words], axis=1).reshape(-1, rows, rows)

    return lambda waves: waves.derived(("sums", held.start, rows), waves.vector[held], partial(stack, waves))


def _shapes() -> dict[str, _Shape]:
    shapes = {}
    # The depths at 16 rows. At 32 rows they are half as much.
    mfma_depths = {"f32": (4,), "xf32": (8,), "f16": (16, 32), "bf16": (16, 32), "i8": (32, 64)}
    for rows in (16, 32):
        for kind, depths in mfma_depths.items():
            for depth in (depth * 16 // rows for depth in depths):
                result = "i32" if kind == "i8" else "f32"
                shapes[f"v_mfma_{result}_{rows}x{rows}x{depth}_{kind}"] = _Shape(rows, depth, (kind, kind))
        for a, b in product(("fp8", "bf8"), repeat=2):
            shapes[f"v_mfma_f32_{rows}x{rows}x{512 // rows}_{a}_{b}"] = _Shape(rows, 512 // rows, (a, b))
        shapes[f"v_mfma_f32_{rows}x{rows}x{2048 // rows}_f8f6f4"] = _Shape(rows, 2048 // rows, None)
        shapes[f"v_mfma_scale_f32_{rows}x{rows}x{2048 // rows}_f8f6f4"] = _Shape(rows, 2048 // rows, None, True)
    for kind, depth in (("f32", 4), ("f16", 32), ("bf16", 32)):
        shapes[f"v_wmma_f32_16x16x{depth}_{kind}"] = _Shape(16, depth, (kind, kind))
    for depth, a, b in product((64, 128), ("fp8", "bf8"), ("fp8", "bf8")):
        shapes[f"v_wmma_f32_16x16x{depth}_{a}_{b}"] = _Shape(16, depth, (a, b))
    shapes["v_wmma_i32_16x16x64_iu8"] = _Shape(16, 64, ("u8", "u8"))
    shapes["v_wmma_f32_16x16x128_f8f6f4"] = _Shape(16, 128, None)
    shapes["v_wmma_scale_f32_16x16x128_f8f6f4"] = _Shape(16, 128, None, True)
    return shapes


DECODERS: dict[str, Decoder] = {opcode: partial(_decode, shape) for opcode, shape in _shapes().items()}
