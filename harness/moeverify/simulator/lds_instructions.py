"""Decoding the `ds_*` instructions that read, write and update LDS."""

from collections.abc import Callable
from functools import partial

import numpy as np

from moeverify.simulator.assembly import Instruction
from moeverify.simulator.cells import ATOMICS, Atomic, Width
from moeverify.simulator.operands import Read, reader, registers
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import Array, Decoder, Step, Waves


def _addresses(instruction: Instruction, position: int, offsets: list[int]) -> list[Read]:
    """For the lanes that execute. The sum wraps at 32 bits."""
    read = reader(instruction.operands[position], "u32")
    return [partial(lambda offset, waves: waves.of_live(read(waves) + np.uint32(offset)), offset) for offset in offsets]


def _offsets(instruction: Instruction, width: Width, stride: int | None) -> list[int]:
    """With a `stride` there are two addresses, whose offsets count so many elements."""
    if stride is None:
        return [instruction.take("offset", 0)]
    return [instruction.take(name, 0) * stride * width.size for name in ("offset0", "offset1")]


def _decode_read(width: Width, stride: int | None, instruction: Instruction) -> Step:
    destination, _ = instruction.expect(2)
    addresses = _addresses(instruction, 1, _offsets(instruction, width, stride))
    first = (Width(2 * width.size) if stride else width).destination(destination)
    filled = instruction.loads_first_operand()

    def step(waves: Waves) -> None:
        parts = [waves.lds.read(waves, address(waves), waves.waves_of_live(), width.size) for address in addresses]
        for n, data in enumerate(parts):
            waves.set_live(first + n * width.registers, width.words(data))
        waves.scoreboard.issue("lds", waves.running, filled)

    return step


def _decode_transposing_read(size: int, transposed: Callable[[Array], Array], instruction: Instruction) -> Step:
    destination, _ = instruction.expect(2)
    (address,) = _addresses(instruction, 1, [instruction.take("offset", 0)])
    first, filled = registers(destination, count=size // 4).start, instruction.loads_first_operand()

    def step(waves: Waves) -> None:
        if waves.live is not None and (waves.live.any(axis=1) != waves.live.all(axis=1)).any():
            raise Unsupported(f"{instruction.opcode} with some lanes off")
        data = transposed(waves.lds.read(waves, address(waves), waves.waves_of_live(), size))
        waves.set_live(first, np.ascontiguousarray(data).view(np.uint8).reshape(-1, size).view(np.uint32))
        waves.scoreboard.issue("lds", waves.running, filled)

    return step


def _columns(element: type[np.generic], rows: int, columns: int, data: Array) -> Array:
    """What `columns` lanes read is a matrix, in lane order, and lane n gets its column n."""
    return data.view(element).reshape(-1, rows, columns).transpose(0, 2, 1)


def _on_nibbles(transposed: Callable[[Array], Array], data: Array) -> Array:
    nibbles = transposed(np.stack([data & 15, data >> 4], axis=-1)).reshape(-1, 2)
    packed: Array = nibbles[:, 0] | (nibbles[:, 1] << 4)
    return packed


def _interleaved_columns(elements: int, data: Array) -> Array:
    """gfx1250's narrow forms. Each lane reads a row of a square, and two squares take turns by half their lanes."""
    return data.reshape(-1, 2, 2, elements // 2, elements).transpose(0, 2, 4, 1, 3)


def _decode_write(width: Width, stride: int | None, instruction: Instruction) -> Step:
    _, *sources = instruction.expect(3 if stride else 2)
    addresses = _addresses(instruction, 0, _offsets(instruction, width, stride))
    parts = list(zip(addresses, map(width.data_in, sources), strict=True))

    def step(waves: Waves) -> None:
        for address, data in parts:
            waves.lds.write(waves, address(waves), waves.waves_of_live(), data(waves))
        waves.scoreboard.issue("lds", waves.running)

    return step


def _decode_atomic(atomic: Atomic, returns: bool, instruction: Instruction) -> Step:
    operands = instruction.expect(2 + returns)
    (address,) = _addresses(instruction, -2, [instruction.take("offset", 0)])
    data, filled = Width(atomic.size).data_in(operands[-1]), instruction.loads_first_operand() if returns else 0

    def step(waves: Waves) -> None:
        found = waves.lds.update(waves, address(waves), waves.waves_of_live(), data(waves), atomic)
        if returns:
            waves.set_live(operands[0].first, found.view(np.uint32))
        waves.scoreboard.issue("lds", waves.running, filled)

    return step


_WORDS = {"b32": Width(4), "b64": Width(8), "b96": Width(12), "b128": Width(16)}
_READS = {
    **_WORDS,
    **{f"{sign}{8 * size}": Width(size, sign == "i") for sign in "ui" for size in (1, 2)},
}
_WRITES = {**_WORDS, "b8": Width(1), "b16": Width(2), "b8_d16_hi": Width(1, half=1), "b16_d16_hi": Width(2, half=1)}
_ATOMICS = ("add_u32", "sub_u32", "min_i32", "max_i32", "min_u32", "max_u32", "and_b32", "or_b32", "xor_b32", "add_f32")
# What follows the verb in the forms with two addresses, on gfx9 and on gfx1250, by their stride.
_PAIRED = {1: ("2", "_2addr"), 64: ("2st64", "_2addr_stride64")}

DECODERS: dict[str, Decoder] = {
    "ds_read_b64_tr_b16": partial(_decode_transposing_read, 8, partial(_columns, np.uint16, 4, 16)),
    "ds_read_b64_tr_b8": partial(_decode_transposing_read, 8, partial(_columns, np.uint8, 8, 16)),
    "ds_read_b64_tr_b4": partial(
        _decode_transposing_read, 8, partial(_on_nibbles, partial(_columns, np.uint8, 16, 16))
    ),
    "ds_load_tr16_b128": partial(_decode_transposing_read, 16, partial(_columns, np.uint16, 8, 8)),
    "ds_load_tr8_b64": partial(_decode_transposing_read, 8, partial(_interleaved_columns, 8)),
    "ds_load_tr4_b64": partial(_decode_transposing_read, 8, partial(_on_nibbles, partial(_interleaved_columns, 16))),
    **{f"ds_{name}": partial(_decode_atomic, ATOMICS[name], False) for name in _ATOMICS},
    **{f"ds_{name.replace('_', '_rtn_')}": partial(_decode_atomic, ATOMICS[name], True) for name in _ATOMICS},
}
for _verbs, _decode, _widths in (
    (("read", "load"), _decode_read, _READS),
    (("write", "store"), _decode_write, _WRITES),
):
    for _generation, _verb in enumerate(_verbs):
        DECODERS |= {f"ds_{_verb}_{name}": partial(_decode, width, None) for name, width in _widths.items()}
        DECODERS |= {
            f"ds_{_verb}{spellings[_generation]}_{name}": partial(_decode, _WORDS[name], stride)
            for stride, spellings in _PAIRED.items()
            for name in ("b32", "b64")
        }
