"""gfx1250's tensor data mover, which copies a tile between global memory and LDS for each wave.

A descriptor in up to four groups of scalar registers gives the tile, and the size of the tensor from the tile's corner
on. Outside the tensor a load gives zeros, and a store does nothing.
"""

from dataclasses import dataclass
from functools import partial
from math import gcd

import numpy as np

from moeverify.simulator.assembly import Instruction
from moeverify.simulator.memory_instructions import CACHE_HINTS
from moeverify.simulator.operands import registers
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import Array, Decoder, Step, Waves

# As (group, first bit, bits). From the innermost axis outwards, where there are several.
_IS_ON, _HAS_WIDE_INDICES, _GATHERS, _LDS_ADDRESS, _ADDRESS = (
    (0, 0, 2),
    (0, 30, 1),
    (0, 31, 1),
    (0, 32, 32),
    (0, 64, 57),
)
_MULTICAST, _LOG_ELEMENT, _BARRIER_OR_ITERATION = (1, 0, 16), (1, 16, 2), (1, 18, 2)
_PADS, _PAD_INTERVAL, _PAD_AMOUNT = (1, 20, 1), (1, 22, 3), (1, 25, 7)
_TENSOR_SIZES = ((1, 48, 32), (1, 80, 32), (2, 0, 32), (2, 32, 32), (3, 48, 32))
_TILE_SIZES = ((1, 112, 16), (1, 128, 16), (1, 144, 16), (2, 112, 16), (3, 80, 16))
_STRIDES = ((1, 160, 48), (1, 208, 48), (2, 64, 48), (3, 0, 48))
_WIDEST_ACCESS = 16


@dataclass(frozen=True)
class _Tile:
    """In bytes."""

    wave: int
    # Of each row: its address, and how much of it is inside the tensor.
    rows: Array
    inside: Array
    width: int
    lds_address: int
    # LDS skips `pad` after each `pad_interval`.
    pad_interval: int
    pad: int


def _tile(wave: int, groups: list[int], is_load: bool) -> _Tile | None:
    def field(place: tuple[int, int, int]) -> int:
        group, first, bits = place
        return groups[group] >> first & ((1 << bits) - 1)

    element, sizes = 1 << field(_LOG_ELEMENT), [field(place) for place in _TILE_SIZES]
    if not field(_IS_ON) or not sizes[0]:
        return None
    if field(_BARRIER_OR_ITERATION) or (is_load and field(_MULTICAST)):
        raise Unsupported("a tensor copy that signals a barrier, iterates or multicasts")
    if field(_GATHERS):
        indices = (groups[2] | groups[3] << 128).to_bytes(32, "little")
        axes = [np.frombuffer(indices, "u4" if field(_HAS_WIDE_INDICES) else "u2")[: sizes[1]].astype(np.int64)]
    else:
        # A size of 0 marks an axis that the tile does not have.
        axes = [np.arange(size) for size in sizes[1 : [*sizes, 0].index(0)]]
    rows, inside = np.array([field(_ADDRESS)]), np.array([element * min(sizes[0], field(_TENSOR_SIZES[0]))])
    for index, stride, size in zip(axes, _STRIDES, _TENSOR_SIZES[1:], strict=False):
        rows = (element * field(stride) * index[:, None] + rows).ravel()
        inside = ((index[:, None] < field(size)) * inside).ravel()
    # A store ignores the padding.
    interval, pad = (8 << field(_PAD_INTERVAL), 4 * (field(_PAD_AMOUNT) + 1)) if is_load and field(_PADS) else (0, 0)
    return _Tile(wave, rows, inside, element * sizes[0], field(_LDS_ADDRESS), interval, pad)


def _pieces(tile: _Tile, size: int) -> Array:
    """For each `size` bytes: the address, that in LDS, the wave, and whether they are inside the tensor."""
    across = np.arange(0, tile.width, size)
    in_lds = size * np.arange(len(tile.rows) * len(across))
    if tile.pad:
        in_lds += in_lds // tile.pad_interval * tile.pad
    address, is_inside = tile.rows[:, None] + across, across < tile.inside[:, None]
    return np.stack([address.ravel(), tile.lds_address + in_lds, np.full(len(in_lds), tile.wave), is_inside.ravel()])


def _decode(is_load: bool, instruction: Instruction) -> Step:
    operands = instruction.expect(4 if len(instruction.operands) > 2 else 2)
    groups = [slice(0) if operand.text == "null" else registers(operand, "scalar") for operand in operands]
    instruction.ignore(*CACHE_HINTS)

    def tiles(waves: Waves) -> list[_Tile]:
        words = [waves.stacked(waves.scalar[group])[:, 0] for group in groups]
        rows = np.flatnonzero(waves.running[waves.ids])
        described = ([int.from_bytes(group[row].tobytes(), "little") for group in words] for row in rows)
        found = (_tile(int(waves.ids[row]), [*bits, 0, 0], is_load) for row, bits in zip(rows, described, strict=True))
        return [tile for tile in found if tile and len(tile.rows)]

    def step(waves: Waves) -> None:
        finish = None
        if found := tiles(waves):
            size = gcd(_WIDEST_ACCESS, *(gcd(t.width, t.pad_interval, int(t.inside.max())) for t in found))
            address, in_lds, who, flags = np.concatenate([_pieces(tile, size) for tile in found], axis=1)
            inside = flags == 1
            if is_load:
                data = np.zeros((len(address), size), np.uint8)
                data[inside] = waves.memory.load(waves, address[inside], who[inside], size)
                finish = waves.lds.start_copy(waves, in_lds, who, data)
                waves.outcome.counters.bytes_read += size * int(inside.sum())
            else:
                data = waves.lds.read(waves, in_lds[inside], who[inside], size)
                waves.memory.store(waves, address[inside], who[inside], data)
                waves.outcome.counters.bytes_written += data.size
        waves.scoreboard.issue("tensor", waves.running, on_finish=finish)

    return step


DECODERS: dict[str, Decoder] = {
    "tensor_load_to_lds": partial(_decode, True),
    "tensor_store_from_lds": partial(_decode, False),
}
