"""LDS instructions, against byte-by-byte models of AMD's manuals."""

from random import Random

import isa
import pytest
from isa import ALL, EXEC, GFX9, GFX950, GFX1250, LANES, SOME_LANES, peek, poke, scalars, span, vectors

from moeverify.simulator import lds_instructions

CONTENTS = Random(0).randbytes(6144)
MASK = scalars(EXEC, 2, SOME_LANES)
# Where Triton aims a lane that it masks. Such a read gives zeros, and such a write is dropped.
OUTSIDE = 0x7FFFFFF0


def addresses(arch):
    return [OUTSIDE if lane == 4 else (7 * lane + 3) % LANES[arch] * 48 for lane in range(LANES[arch])]


def offset_forms(pair, stride, size):
    """Modifiers, and the offset in bytes of each element."""
    unit = size * (64 if stride else 1)
    if pair:
        return {"offset0:5 offset1:2": [5 * unit, 2 * unit], "offset1:1": [0, unit]}
    return {"offset:272": [272], "": [0]}


def check_read(arch, opcode, pair, stride, kind, bits):
    size, at = int(bits) // 8, addresses(arch)
    each = -(-size // 4)
    for modifiers, offsets in offset_forms(pair, stride, size).items():
        count = each * len(offsets)
        # The address is also the first register of the result.
        before = [address | Random(address).getrandbits(32 * count) << 32 for address in at]
        line = f"{opcode} {span(10, count)}, v10 {modifiers}"
        state = {"v": vectors(10, count + 1, before), "s": MASK, "lds": CONTENTS}
        expected = list(before)
        for lane in isa.live_lanes(arch, SOME_LANES):
            values = [peek(CONTENTS, at[lane] + offset, size) for offset in offsets]
            values = [isa.signed(value, 8 * size) % 2**32 if kind == "i" else value for value in values]
            expected[lane] = isa.join([*values, before[lane] >> 32 * count], 32 * each)
        assert isa.lanes_of(isa.run(arch, line, **state), 10, count + 1) == expected, line
    isa.assert_needs_wait(arch, line, "ds", f"v_mov_b32 v0, v{9 + count}", **state)
    isa.assert_counted(arch, line, "ds", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


def check_write(arch, opcode, pair, stride, bits, high):
    rng, size, at = Random(1), int(bits) // 8, addresses(arch)
    count = -(-size // 4)
    data = {first: [rng.getrandbits(32 * count) for _ in at] for first in ((10, 20) if pair else (10,))}
    # With a long stride, one lane's element could land on another's, so few lanes write.
    mask = 0b10101 if stride else SOME_LANES
    state = {"v": {2: at}, "s": scalars(EXEC, 2, mask), "lds": CONTENTS}
    for first, values in data.items():
        state["v"] |= vectors(first, count, values)
    for modifiers, offsets in offset_forms(pair, stride, size).items():
        line = f"{opcode} v2, {', '.join(span(first, count) for first in data)} {modifiers}"
        expected = bytearray(CONTENTS)
        for offset, values in zip(offsets, data.values(), strict=True):
            for lane in isa.live_lanes(arch, mask):
                if at[lane] != OUTSIDE:
                    poke(expected, at[lane] + offset, size, values[lane] >> 16 * bool(high))
        assert isa.run(arch, line, **state).lds() == expected, line
    isa.assert_counted(arch, line, "ds", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


def check_atomic(arch, opcode, operation, returns, kind):
    """Lanes that collide may go in any order. The simulator takes them in lane order, and so does this model."""
    rng = Random(2)
    before = b"".join(isa.atomic_operand(rng, kind).to_bytes(4, "little") for _ in range(16))
    at = [4 * (5 * lane % 11) for lane in range(LANES[arch])]
    data = [isa.atomic_operand(rng, kind) for _ in at]
    after, found = bytearray(before), [7] * len(at)
    for lane in isa.live_lanes(arch, SOME_LANES):
        old = peek(after, at[lane] + 8, 4)
        poke(after, at[lane] + 8, 4, isa.atomic_result(operation, kind, old, data[lane]))
        found[lane] = old if returns else 7
    line = f"{opcode} {'v20, ' if returns else ''}v2, v10 offset:8"
    state = {"v": {2: at, 10: data, 20: 7}, "s": MASK, "lds": before}
    ended = isa.run(arch, line, **state)
    assert (ended.lds(), isa.lanes_of(ended, 20), isa.lanes_of(ended, 10)) == (after, found, data)
    if returns:
        isa.assert_needs_wait(arch, line, "ds", "v_mov_b32 v0, v20", **state)
    isa.assert_counted(arch, line, "ds", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


# For item n of lane t's result: the lane whose address it is read through, and which of that lane's items it is.
# The manuals do not give these. They are as Triton's compiled code, or AMD's emulator rocjitsu, has them.
TRANSPOSES = {
    "ds_read_b64_tr_b16": lambda t, n: (t // 16 * 16 + 4 * n + t % 16 // 4, t % 4),
    "ds_read_b64_tr_b8": lambda t, n: (t // 16 * 16 + 2 * n + t % 16 // 8, t % 8),
    "ds_read_b64_tr_b4": lambda t, n: (t // 16 * 16 + n, t % 16),
    "ds_load_tr16_b128": lambda t, n: (t // 8 * 8 + n, t % 8),
    "ds_load_tr8_b64": lambda t, n: (t // 16 * 16 + t % 16 // 8 * 4 + n % 4 + n // 4 * 8, t % 8),
    "ds_load_tr4_b64": lambda t, n: (t // 16 * 8 + n % 8 + n // 8 * 16, t % 16),
}


def check_transpose(arch, opcode, bits):
    bits, size = int(bits), 16 if "b128" in opcode else 8
    at = [(7 * lane + 3) % LANES[arch] * 48 for lane in range(LANES[arch])]
    read = [peek(CONTENTS, address + 32, size) for address in at]
    sources = [[TRANSPOSES[opcode](lane, n) for n in range(8 * size // bits)] for lane in range(len(at))]
    expected = [isa.join([isa.field(read[lane], bits, item) for lane, item in items], bits) for items in sources]
    line, state = f"{opcode} {span(10, size // 4)}, v10 offset:32", {"v": {10: at}, "lds": CONTENTS}
    assert isa.lanes_of(isa.run(arch, line, **state), 10, size // 4) == expected
    isa.assert_needs_wait(arch, line, "ds", f"v_mov_b32 v0, v{9 + size // 4}", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


CHECKS = [
    (r"ds_read(2)?(st64)?_([bui])(\d+)", GFX9, check_read),
    (r"ds_load(_2addr)?(_stride64)?_([bui])(\d+)", GFX1250, check_read),
    (r"ds_write(2)?(st64)?_b(\d+)(_d16_hi)?", GFX9, check_write),
    (r"ds_store(_2addr)?(_stride64)?_b(\d+)(_d16_hi)?", GFX1250, check_write),
    (r"ds_(add|sub|min|max|and|or|xor)(_rtn)?_([buif]32)", ALL, check_atomic),
    (r"ds_read_b64_tr_b(\d+)", GFX950, check_transpose),
    (r"ds_load_tr(\d+)_b\d+", GFX1250, check_transpose),
]


@pytest.mark.parametrize("opcode", lds_instructions.DECODERS)
def test_opcode(opcode):
    isa.check_by_table(CHECKS, opcode)
