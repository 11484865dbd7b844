"""gfx1250's tensor data mover, against an element-by-element model of AMD's manual."""

from itertools import product
from random import Random
from typing import NamedTuple

import isa
import pytest
from isa import EXEC, GFX1250, peek, poke, scalars
from snippets import execute

from moeverify.simulator import tensor_copies
from moeverify.simulator.outcome import Unsupported

CONTENTS, LDS = Random(0).randbytes(4096), Random(1).randbytes(2048)
START, LDS_START = 64, 32


class Copy(NamedTuple):
    element: int
    # Innermost first, in elements.
    tile: tuple
    tensor: tuple
    strides: tuple
    # The bytes between gaps in LDS, and the bytes of a gap.
    pad: tuple = ()
    rows: tuple = ()
    row_bits: int = 16


COPIES = [
    Copy(4, (12,), (9,), ()),
    Copy(1, (16, 4), (40, 9), (50,)),
    Copy(2, (8, 6), (5, 4), (21,)),
    Copy(8, (4, 3), (4, 3), (7,)),
    Copy(2, (16, 5), (16, 4), (24,), pad=(32, 8)),
    Copy(1, (32, 4), (30, 4), (40,), pad=(16, 12)),
    Copy(1, (16, 8), (16, 8), (40,), pad=(64, 16)),
    Copy(4, (4, 3, 3), (3, 3, 2), (6, 31)),
    Copy(2, (4, 2, 3, 2, 3), (3, 2, 2, 2, 2), (5, 11, 37, 101)),
    Copy(2, (8, 11), (6, 20), (10,), rows=(0, 2, 3, 5, 8, 9, 13, 17, 19, 20, 900)),
    Copy(4, (4, 6), (4, 30), (5,), pad=(16, 8), rows=(1, 4, 7, 22, 29, 0x10002), row_bits=32),
]


def descriptor(copy, address):
    tile, tensor, strides = ((*sizes, 0, 0, 0, 0) for sizes in (copy.tile, copy.tensor, copy.strides))
    first = 1 | (copy.row_bits == 32) << 30 | bool(copy.rows) << 31 | LDS_START << 32 | address << 64 | 2 << 126
    second = copy.element.bit_length() - 1 << 16 | tensor[0] << 48 | tensor[1] << 80 | isa.join(tile[:3], 16) << 112
    second |= strides[0] << 160 | strides[1] << 208
    if copy.pad:
        second |= 1 << 20 | copy.pad[0].bit_length() - 4 << 22 | copy.pad[1] // 4 - 1 << 25
    rest = tensor[2] | tensor[3] << 32 | strides[2] << 64 | tile[3] << 112
    rest |= (strides[3] | tensor[4] << 48 | tile[4] << 80) << 128
    if copy.rows:
        rest = isa.join(copy.rows, copy.row_bits)
    return scalars(0, 4, first) | scalars(4, 8, second) | scalars(12, 8, rest)


def elements(copy, is_padded):
    """Each element's place in LDS, and in memory if it lies inside the tensor."""
    for number, outermost_first in enumerate(product(*map(range, reversed(copy.tile)))):
        index = list(reversed(outermost_first))
        if copy.rows:
            index[1] = copy.rows[index[1]]
        moved = number * copy.element
        gaps = moved // copy.pad[0] * copy.pad[1] if copy.pad and is_padded else 0
        at = START + copy.element * sum(i * stride for i, stride in zip(index, (1, *copy.strides), strict=True))
        is_inside = all(i < size for i, size in zip(index, copy.tensor, strict=True))
        yield LDS_START + moved + gaps, at if is_inside else None


def check_copy(arch, opcode, verb):
    for copy in COPIES:
        memory, lds, shared = isa.tensor_of(CONTENTS), bytearray(LDS), bytearray(CONTENTS)
        for place, at in elements(copy, is_padded=verb == "load"):
            if verb == "load":
                poke(lds, place, copy.element, 0 if at is None else peek(CONTENTS, at, copy.element))
            elif at is not None:
                poke(shared, at, copy.element, peek(LDS, place, copy.element))
        line = f"{opcode} s[0:3], s[4:11]{', s[12:15], s[16:19]' if copy.rows or len(copy.tile) > 2 else ''}"
        state = {"v": {2: LDS_START}, "s": descriptor(copy, memory.data_ptr() + START), "memory": [memory], "lds": LDS}
        # It runs whatever EXEC holds.
        ended = isa.run(arch, line, **{**state, "s": {**state["s"], EXEC: 0}})
        assert (ended.lds(), memory.numpy().tobytes()) == (lds, shared), copy
    if verb == "load":
        isa.assert_needs_wait(arch, line, "tensor", "ds_load_u8 v0, v2", **state)
    isa.assert_counted(arch, line, "tensor", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


@pytest.mark.parametrize("opcode", tensor_copies.DECODERS)
def test_opcode(opcode):
    isa.check_by_table([("tensor_(load|store)_(?:to|from)_lds", GFX1250, check_copy)], opcode)


def test_each_wave_makes_its_own_copy_unless_its_count_is_zero():
    memory = isa.tensor_of(CONTENTS)
    s = descriptor(Copy(1, (16, 1), (16, 1), (16,)), memory.data_ptr()) | {0: [1, 0, 1], 1: [0, 16, 32]}
    code = "tensor_load_to_lds s[0:3], s[4:11]\ns_wait_tensorcnt 0\ns_barrier_signal -1\ns_barrier_wait -1"
    ended = isa.run("gfx1250", code, s=s, memory=[memory], lds=LDS[:48], per_group=3)
    assert ended.lds() == CONTENTS[:16] + LDS[16:32] + CONTENTS[:16]


def test_a_store_takes_its_turn_on_the_counter():
    memory = isa.tensor_of(CONTENTS)
    s = descriptor(COPIES[1], memory.data_ptr())
    s |= {20 + n: s[n] for n in range(4)} | {21: 1024}
    code = "tensor_load_to_lds s[0:3], s[4:11]\ntensor_store_from_lds s[20:23], s[4:11]\ns_wait_tensorcnt 1"
    assert not execute("gfx1250", f"{code}\nds_load_u8 v0, v2", v={2: LDS_START}, s=s, memory=[memory], lds=LDS).hazards


@pytest.mark.parametrize("bit", [0, 18, 19], ids=["multicast", "barrier", "iteration"])
def test_a_descriptor_that_is_not_modelled_is_refused(bit):
    memory = isa.tensor_of(CONTENTS)
    s = descriptor(COPIES[7], memory.data_ptr())
    s[4] |= 1 << bit
    with pytest.raises(Unsupported):
        execute("gfx1250", "tensor_load_to_lds s[0:3], s[4:11], s[12:15], s[16:19]", s=s, memory=[memory], lds=LDS)
