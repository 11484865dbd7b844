"""Decoding the instructions that move values between lanes. DPP, which is an encoding of others, is in `lanewise`."""

import re
from functools import partial
from typing import Any

import numpy as np

from moeverify.simulator.assembly import EXEC, Instruction
from moeverify.simulator.operands import reader, registers, writer
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import Array, Decoder, Step, Waves


def _from_lanes(waves: Waves, values: Array, lanes: Array) -> Array:
    if len(lanes) == 1:
        return waves.widened(values)[:, lanes[0]]
    return np.take_along_axis(waves.full(values), lanes, axis=1)


def _decode_read_first_lane(instruction: Instruction) -> Step:
    destination, source = instruction.expect(2)
    read, write = reader(source, "u32"), writer(destination, "u32")
    return lambda waves: write(waves, _from_lanes(waves, read(waves), waves.mask(EXEC).argmax(axis=1)[:, None]))


def _decode_read_lane(instruction: Instruction) -> Step:
    destination, source, lane = instruction.expect(3)
    read, read_lane, write = reader(source, "u32"), reader(lane, "u32"), writer(destination, "u32")
    return lambda waves: write(waves, _from_lanes(waves, read(waves), read_lane(waves) % waves.chip.lanes))


def _decode_write_lane(instruction: Instruction) -> Step:
    """It ignores EXEC."""
    destination, source, lane = instruction.expect(3)
    register, read, read_lane = registers(destination, count=1).start, reader(source, "u32"), reader(lane, "u32")

    def step(waves: Waves) -> None:
        before = waves.vector[register]
        after = np.where(waves.lane == read_lane(waves) % waves.chip.lanes, read(waves), before)
        waves.vector[register] = waves.where_active(after, before)

    return step


def _decode_swap(kind: str, instruction: Instruction) -> Step:
    operands = instruction.expect(2)
    reads, writes = [reader(a, kind) for a in operands], [writer(a, kind) for a in reversed(operands)]

    def step(waves: Waves) -> None:
        for write, values in zip(writes, [read(waves) for read in reads], strict=True):
            write(waves, values)

    return step


def _decode_swap_lanes(distance: int, instruction: Instruction) -> Step:
    """In each `2 * distance` lanes, the upper half of the first register and the lower of the second change places."""
    first, second = (registers(operand, count=1).start for operand in instruction.expect(2))
    lane = np.arange(instruction.chip.lanes)
    is_upper, partner = lane & distance != 0, lane ^ distance

    def step(waves: Waves) -> None:
        # Only gfx1250's manual says that a lane that is off is still read.
        if waves.chip.is_gfx9 and waves.live is not None and (waves.live != waves.live[:, partner]).any():
            raise Unsupported(f"{instruction.opcode} between a lane that is on and one that is off")
        a, b = waves.widened(waves.vector[first]), waves.widened(waves.vector[second])
        waves.set_vector(first, np.where(is_upper, b[:, partner], a))
        waves.set_vector(second, np.where(is_upper, b, a[:, partner]))

    return step


def _decode_permute_row(crosses: bool, instruction: Instruction) -> Step:
    """Two scalars hold, in a nibble for each lane of a row, the lane that it reads in its own row or the other."""
    destination, source, *selectors = instruction.expect(4)
    register, read = registers(destination, count=1).start, reader(source, "u32")
    low, high = (reader(selector, "u32") for selector in selectors)
    reads_any_lane, reads_zero = instruction.take("op_sel", [0, 0])[:2]

    def step(waves: Waves) -> None:
        lane = waves.lane
        selector = np.where(lane & 8, high(waves), low(waves)) >> (4 * (lane & 7))
        origin = ((lane ^ (16 if crosses else 0)) & 16) | (selector & 15)
        values = _from_lanes(waves, read(waves), origin)
        if waves.live is not None and not reads_any_lane:
            fallback = np.uint32(0) if reads_zero else waves.vector[register]
            values = np.where(_from_lanes(waves, waves.live, origin), values, fallback)
        waves.set_vector(register, values)

    return step


def _pulled(waves: Waves, values: Array, origin: Array) -> Array:
    """A lane that is off gives 0."""
    return _from_lanes(waves, values if waves.live is None else np.where(waves.live, values, np.uint32(0)), origin)


def _decode_permute(pushes: bool, instruction: Instruction) -> Step:
    """These go through LDS's hardware, and need its wait, but touch no memory."""
    destination, address, source = instruction.expect(3)
    register, read_address, read = registers(destination, count=1).start, reader(address, "u32"), reader(source, "u32")
    offset, filled = instruction.take("offset", 0), instruction.loads_first_operand()

    def step(waves: Waves) -> None:
        lanes = waves.widened(((read_address(waves) + np.uint32(offset)) >> 2) % waves.chip.lanes)
        if pushes:
            values = np.zeros(waves.shape, np.uint32)
            rows = waves.of_live(np.arange(len(values))[:, None])
            values[rows, waves.of_live(lanes)] = waves.of_live(read(waves))
        else:
            values = _pulled(waves, read(waves), lanes)
        waves.set_vector(register, values)
        waves.scoreboard.issue("lds", waves.running, filled)

    return step


def _decode_swizzle(instruction: Instruction) -> Step:
    destination, source = instruction.expect(2)
    register, read = registers(destination, count=1).start, reader(source, "u32")
    origin = _swizzled(str(instruction.take("offset")), np.arange(instruction.chip.lanes))[None]
    filled = instruction.loads_first_operand()

    def step(waves: Waves) -> None:
        waves.set_vector(register, _pulled(waves, read(waves), origin))
        waves.scoreboard.issue("lds", waves.running, filled)

    return step


def _swizzled(pattern: str, lane: Array) -> Any:
    mode, *arguments = re.findall(r"\w+", pattern.removeprefix("swizzle"))
    if mode == "BITMASK_PERM":
        # A letter for each of the lane number's five low bits: 0, 1, preserved or inverted.
        kept, flipped = (int("".join("01"[letter in chosen] for letter in arguments[0]), 2) for chosen in ("pi", "1i"))
        return (lane & (~31 | kept)) ^ flipped
    if mode == "QUAD_PERM":
        return (lane & ~3) | np.array(arguments, np.int64)[lane & 3]
    if mode == "SWAP":
        return lane ^ int(arguments[0])
    if mode == "REVERSE":
        return lane ^ (int(arguments[0]) - 1)
    if mode == "BROADCAST":
        return (lane & -int(arguments[0])) | int(arguments[1])
    raise Unsupported(f"the modifier offset:{pattern} of ds_swizzle_b32")


DECODERS: dict[str, Decoder] = {
    "v_readfirstlane_b32": _decode_read_first_lane,
    "v_readlane_b32": _decode_read_lane,
    "v_writelane_b32": _decode_write_lane,
    "v_swap_b32": partial(_decode_swap, "u32"),
    "v_swap_b16": partial(_decode_swap, "u16"),
    "v_permlane16_swap_b32": partial(_decode_swap_lanes, 16),
    "v_permlane32_swap_b32": partial(_decode_swap_lanes, 32),
    "v_permlane16_b32": partial(_decode_permute_row, False),
    "v_permlanex16_b32": partial(_decode_permute_row, True),
    "ds_bpermute_b32": partial(_decode_permute, False),
    "ds_permute_b32": partial(_decode_permute, True),
    "ds_swizzle_b32": _decode_swizzle,
}
