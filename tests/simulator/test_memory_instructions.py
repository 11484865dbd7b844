"""Scalar, global, buffer and scratch memory instructions, against byte-by-byte models of AMD's manuals."""

import re
from random import Random
from typing import NamedTuple

import isa
import numpy as np
import pytest
from isa import ALL, EXEC, GFX9, GFX950, GFX1250, LANES, M0, SOME_LANES, peek, poke, scalars, span, vectors
from snippets import execute

from moeverify.simulator import memory_instructions
from moeverify.simulator.outcome import Fault, Unsupported

# The address is in v[2:3], s[4:7] and s8, the data from v10, and an atomic's result from v20.
SIZE, SCRATCH, TRITONS_SIZE, MASKED = 2048, 128, 0x7FFFFFFE, 0x80000000
CONTENTS = Random(0).randbytes(SIZE)
PRIVATE = np.frombuffer(Random(1).randbytes(64 * SCRATCH), np.uint8).reshape(64, SCRATCH)


class Mode(NamedTuple):
    vector: str
    # The scalar operands and the modifiers.
    rest: str
    v: dict
    s: dict
    # The byte that each lane means, or None if the range check drops it.
    at: list
    immediate: int = 0


def descriptor(arch, base, size):
    return scalars(4, 4, base | size << 64 | 0x27000 << 96 if arch in GFX9 else base | size << 57)


def global_modes(arch, base, at, size):
    yield Mode("v[2:3]", "off offset:-16", vectors(2, 2, [base + a + 16 for a in at]), {}, at, -16)
    # The top bit of the offset is a sign only on gfx1250.
    moved = base - 48 + (-MASKED if arch in GFX9 else MASKED)
    yield Mode("v2", "s[4:5] offset:48", {2: [MASKED + a for a in at]}, scalars(4, 2, moved), at, 48)
    if arch in GFX1250:
        indices = {2: [a // size - 5 for a in at]}
        yield Mode("v2", "s[4:5] scale_offset", indices, scalars(4, 2, base + 5 * size), at)


def buffer_modes(arch, base, at, size):
    zero = "0" if arch in GFX9 else "null"
    masked = [None if lane % 5 == 2 else a for lane, a in enumerate(at)]
    offsets = {2: [MASKED if a is None else a for a in masked]}
    s = {**descriptor(arch, base - 112, TRITONS_SIZE), 8: 64}
    yield Mode("v2", "s[4:7], s8 offen offset:48", offsets, s, masked, 48)
    end = sorted(at)[len(at) // 2]
    cut = [a if a < end else None for a in at]
    yield Mode("v2", f"s[4:7], {zero} offen", {2: at}, descriptor(arch, base, end), cut)
    s = descriptor(arch, base, TRITONS_SIZE)
    if arch in GFX9:  # A negative register and the immediate wrap round to a small offset.
        yield Mode("v2", "s[4:7], 0 offen offset:96", {2: [a - 96 for a in at]}, s, at, 96)
    else:  # The scalar offset counts in the range check.
        yield Mode("v2", "s[4:7], s8 offen", {2: at}, {**descriptor(arch, base - 64, end + 64), 8: 64}, cut)
    if len(set(at)) < len(at):  # Lanes may share an address.
        yield Mode("off", "s[4:7], s8 offset:16", {}, {**s, 8: at[0]}, [at[0] + 16] * len(at))


def scratch_modes(arch, _, at, size):
    yield Mode("v2", "off offset:16", {2: at}, {}, [a + 16 for a in at])
    yield Mode("v2", "s8 offset:-16", {2: at}, {8: 48}, [a + 32 for a in at])
    yield Mode("off", "s8 offset:16", {}, {8: 32}, [48] * len(at))
    yield Mode("off", "off offset:32", {}, {}, [32] * len(at))
    if arch in GFX1250:
        yield Mode("v2", "s8 scale_offset", {2: [a // size for a in at]}, {8: 16}, [a + 16 for a in at])


def cases(arch, space, size, slots=None, contents=CONTENTS):
    """Each addressing mode, with fresh memory. Lanes have an element each, or share one of `slots`."""
    memory, slots = isa.tensor_of(contents), 5 if space == "scratch" else slots or LANES[arch]
    at = [(7 * lane + 3) % slots * size for lane in range(LANES[arch])]
    modes = {"global": global_modes, "buffer": buffer_modes, "scratch": scratch_modes}[space]
    for mode in modes(arch, memory.data_ptr(), at, size):
        memory.copy_(isa.tensor_of(contents))
        s = mode.s | scalars(EXEC, 2, SOME_LANES)
        yield mode, memory, {"v": dict(mode.v), "s": s, "memory": [memory], "scratch": PRIVATE[: LANES[arch]]}


def size_of(width):
    if dwords := re.fullmatch(r"dword(?:x(\d+))?", width):
        return 4 * int(dwords[1] or 1)
    return 1 if "byte" in width else 2 if "short" in width else int(re.search(r"[bui](\d+)$", width)[1]) // 8


def extended(width, value):
    return isa.signed(value, 8 * size_of(width)) % 2**32 if re.match("sbyte|sshort|i8|i16", width) else value


def check_scalar_load(arch, opcode, width):
    size, memory = size_of(width), isa.tensor_of(CONTENTS)
    count, unit, base = -(-size // 4), min(size, 4), memory.data_ptr()
    # Each wave has its own offset. Bits below the unit are dropped from each part of the address.
    s = {**scalars(4, 2, base), 8: [64, 197], 9: 3, 16 + count: 7, **scalars(EXEC, 2, 0)}
    state = {"s": s, "memory": [memory], "per_group": 2}
    for offset, immediate, registers in ("0x28", 40, [0, 0]), ("s8", 0, s[8]), ("s8 offset:0x13", 19, s[8]):
        line = f"{opcode} {span(16, count, 's')}, s[4:5], {offset}"
        ended = isa.run(arch, line, **state)
        for wave, register in enumerate(registers):
            at = (immediate // unit + register // unit) * unit
            found = isa.join([int(ended.s(16 + n)[wave]) for n in range(count + 1)], 32)
            assert found == extended(width, peek(CONTENTS, at, size)) | 7 << 32 * count, line
    if arch in GFX1250:
        ended = isa.run(arch, f"{opcode} {span(16, count, 's')}, s[4:5], s9 scale_offset", **state)
        assert ended.s(16)[0] == extended(width, peek(CONTENTS, 3 * size, unit))
    isa.assert_needs_wait(arch, line, "km", f"s_mov_b32 s0, s{15 + count}", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


def check_load(arch, opcode, space, width):
    size = size_of(width)
    count = -(-size // 4)
    before = [Random(lane).getrandbits(32 * count + 32) for lane in range(LANES[arch])]
    for mode, _, state in cases(arch, space, size, slots=29):
        state["v"] |= vectors(10, count + 1, before)
        line = f"{opcode} {span(10, count)}, {mode.vector}, {mode.rest}"
        expected = list(before)
        for lane in isa.live_lanes(arch, SOME_LANES):
            source = PRIVATE[lane].tobytes() if space == "scratch" else CONTENTS
            value = 0 if mode.at[lane] is None else extended(width, peek(source, mode.at[lane], size))
            # These chips have ECC, so a load into half of a register clears the other half.
            expected[lane] = before[lane] >> 32 * count << 32 * count | value << 16 * ("hi" in width)
        assert isa.lanes_of(isa.run(arch, line, **state), 10, count + 1) == expected, line
    isa.assert_needs_wait(arch, line, "load", f"v_mov_b32 v0, v{9 + count}", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


def with_data(space, mode, data):
    return f"{data}, {mode.vector}, {mode.rest}" if space == "buffer" else f"{mode.vector}, {data}, {mode.rest}"


def check_store(arch, opcode, space, width):
    size = size_of(width)
    count = -(-size // 4)
    data = [Random(lane).getrandbits(32 * count) for lane in range(LANES[arch])]
    for mode, memory, state in cases(arch, space, size):
        state["v"] |= vectors(10, count, data)
        line = f"{opcode} {with_data(space, mode, span(10, count))}"
        shared, private = bytearray(CONTENTS), [bytearray(row) for row in state["scratch"]]
        for lane in isa.live_lanes(arch, SOME_LANES):
            if mode.at[lane] is not None:
                target = private[lane] if space == "scratch" else shared
                poke(target, mode.at[lane], size, data[lane] >> 16 * ("hi" in width))
        ended = isa.run(arch, line, **state)
        assert (memory.numpy().tobytes(), ended.waves.scratch.tobytes()) == (shared, b"".join(private)), line
    isa.assert_counted(arch, line, "store", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


def check_gfx9_atomic(arch, opcode, space, sign, operation, wide):
    check_atomic(arch, opcode, space, operation, ("i" if sign == "s" else "u") + ("64" if wide else "32"))


def check_atomic(arch, opcode, space, operation, kind):
    """Lanes that collide may go in any order. The simulator takes them in lane order, and so does this model."""
    rng, size, lanes = Random(2), 8 if "64" in kind else 4, LANES[arch]
    count, returning = size // 4, "sc0" if arch in GFX9 else "th:TH_ATOMIC_RETURN"
    contents = b"".join(isa.atomic_operand(rng, kind).to_bytes(size, "little") for _ in range(32))
    for number, (mode, memory, state) in enumerate(cases(arch, space, size, slots=19, contents=contents)):
        data = [isa.atomic_operand(rng, kind) for _ in range(lanes)]
        if operation == "cmpswap":  # Every third lane expects a value that is off by one high bit.
            guesses = [peek(contents, at or 0, size) ^ (n % 3 == 0) << 8 * size - 2 for n, at in enumerate(mode.at)]
            data = [isa.join(pair, 8 * size) for pair in zip(data, guesses, strict=True)]
        sources = count * (2 if operation == "cmpswap" else 1)
        state["v"] |= vectors(10, sources, data) | vectors(20, sources, data)
        after, found = bytearray(contents), [value % 256**size for value in data]
        for lane in isa.live_lanes(arch, SOME_LANES):
            found[lane] = 0 if mode.at[lane] is None else peek(after, mode.at[lane], size)
            if mode.at[lane] is not None:
                poke(after, mode.at[lane], size, isa.atomic_result(operation, kind, found[lane], data[lane]))
        operands = with_data(space, mode, span(10, sources))
        result, destination = (10, "") if space == "buffer" else (20, f"{span(20, count)}, ")
        silent, line = f"{opcode} {operands}", f"{opcode} {destination}{operands} {returning}"
        assert isa.lanes_of(isa.run(arch, line, **state), result, count) == found, line
        assert memory.numpy().tobytes() == after, line
        if number == 0:
            memory.copy_(isa.tensor_of(contents))
            assert isa.lanes_of(isa.run(arch, silent, **state), 10, sources) == data, silent
            assert memory.numpy().tobytes() == after, silent
            isa.assert_counted(arch, silent, "store", **state)
            isa.assert_needs_wait(arch, line, "load", f"v_mov_b32 v0, v{result + count - 1}", **state)
            isa.assert_refuses_unknown_modifier(arch, line, **state)


def check_copy_at_m0(arch, opcode, space, width):
    """A lane has a dword of LDS, or four if it loads more. The immediate moves both addresses."""
    size = size_of(width)
    pitch, before = 4 if size <= 4 else 16, Random(3).randbytes(SIZE)
    for mode, _, state in cases(arch, space, size):
        state["s"][M0], state["lds"] = 256, before
        line = f"{opcode} {mode.vector}, {mode.rest}{' lds' if space == 'buffer' else ''}"
        expected = bytearray(before)
        for lane in isa.live_lanes(arch, SOME_LANES):
            value = 0 if mode.at[lane] is None else extended(width, peek(CONTENTS, mode.at[lane], size))
            poke(expected, 256 + mode.immediate + lane * pitch, max(size, 4), value)
        assert isa.run(arch, line, **state).lds() == expected, line
    state["v"][4] = 256 + mode.immediate
    isa.assert_needs_wait(arch, line, "load", "ds_read_u8 v0, v4", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


def check_asynchronous_copy(arch, opcode, verb, width):
    size, before = size_of(width), Random(3).randbytes(SIZE)
    # Triton masks a lane of a load by aiming it outside LDS.
    places = [0x7FFFFFFF if verb == "load" and lane == 4 else 1024 - 32 * lane + 64 for lane in range(32)]
    for mode, memory, state in cases(arch, "global", size):
        state["v"][4], state["lds"] = places, before
        line = f"{opcode} {f'v4, {mode.vector}' if verb == 'load' else f'{mode.vector}, v4'}, {mode.rest}"
        lds, shared = bytearray(before), bytearray(CONTENTS)
        for lane in isa.live_lanes(arch, SOME_LANES):
            if verb == "store":
                poke(shared, mode.at[lane], size, peek(before, places[lane] + mode.immediate, size))
            elif places[lane] < SIZE:
                poke(lds, places[lane] + mode.immediate, size, peek(CONTENTS, mode.at[lane], size))
        assert (isa.run(arch, line, **state).lds(), memory.numpy().tobytes()) == (lds, shared), line
    if verb == "load":
        isa.assert_needs_wait(arch, line, "async", "ds_load_u8 v0, v4", **state)
    else:  # A store may overtake an earlier load, so a wait that leaves one in flight does not settle that load.
        load = "global_load_async_to_lds_b8 v5, v6, s[4:5]"
        state["v"] |= {5: range(32), 6: SIZE // 2}
        ended = execute(arch, f"{load}\n{line}\ns_wait_asynccnt 1\nds_load_u8 v0, v5", **state)
        assert "missing wait" in "".join(ended.hazards)
    isa.assert_counted(arch, line, "async", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)


SPACE = "(global|buffer|scratch)"
OLD = r"((?:dword(?:x\d+)?|[us]?byte|[us]?short)(?:_d16(?:_hi)?)?)"
NEW = r"((?:d16_(?:hi_)?)?[bui]\d+)"
INTEGER = "(add|sub|min|max|and|or|xor|swap|cmpswap)"
CHECKS = [
    (f"s_load_{OLD}", GFX9, check_scalar_load),
    (f"s_load_{NEW}", GFX1250, check_scalar_load),
    (f"{SPACE}_load_{OLD}", GFX9, check_load),
    (f"{SPACE}_load_{NEW}", GFX1250, check_load),
    (f"{SPACE}_store_{OLD}", GFX9, check_store),
    (f"{SPACE}_store_{NEW}", GFX1250, check_store),
    (f"{SPACE}_atomic_([su]?){INTEGER}(_x2)?", GFX9, check_gfx9_atomic),
    (f"{SPACE}_atomic_{INTEGER}_([bui](?:32|64))", GFX1250, check_atomic),
    ("(buffer)_atomic_pk_(add)_(bf16)", GFX950 + GFX1250, check_atomic),
    (f"{SPACE}_atomic_(?:pk_)?(add)_(f32|f64|f16|bf16)", ALL, check_atomic),
    ("(global)_load_lds_(ubyte|ushort|dword)", GFX9, check_copy_at_m0),
    ("(global)_load_lds_(dwordx[34])", GFX950, check_copy_at_m0),
    (f"global_(load|store)_async_(?:to|from)_lds_{NEW}", GFX1250, check_asynchronous_copy),
]


@pytest.mark.parametrize("opcode", memory_instructions.DECODERS)
def test_opcode(opcode):
    isa.check_by_table(CHECKS, opcode)


@pytest.mark.parametrize("width", ["ubyte", "sbyte", "ushort", "sshort", "dword", "dwordx3", "dwordx4"])
def test_a_buffer_load_can_fill_lds(width):
    for arch in GFX950 if "x" in width else GFX9:
        check_copy_at_m0(arch, f"buffer_load_{width}", "buffer", width)


@pytest.mark.parametrize(
    ("arch", "expected"), [("gfx942", 0x00800000), ("gfx950", 0x00800000), ("gfx1250", 0x00800005)]
)
@pytest.mark.parametrize(("old", "added"), [(5, 0x00800000), (0x00800000, 5)])
def test_only_gfx9_flushes_the_denormal_inputs_of_an_fp32_atomic(arch, expected, old, added):
    memory = isa.tensor_of(old.to_bytes(4, "little"))
    s = scalars(4, 2, memory.data_ptr()) | scalars(EXEC, 2, 1)
    isa.run(arch, "global_atomic_add_f32 v2, v10, s[4:5]", v={2: 0, 10: added}, s=s, memory=[memory])
    assert peek(memory.numpy().tobytes(), 0, 4) == expected


@pytest.mark.parametrize(("arch", "offset"), [("gfx942", -64), ("gfx942", 2**31 + 64), ("gfx1250", -16)])
def test_an_offset_that_has_overflowed_reads_zero_and_is_a_hazard(arch, offset):
    # On gfx1250 the sum with the immediate has 45 bits, and so does not wrap back into range.
    memory = isa.tensor_of(CONTENTS)
    line = f"buffer_load_{'dword' if arch in GFX9 else 'b32'} v10, v2, s[4:7], s8 offen offset:32"
    s = {**descriptor(arch, memory.data_ptr(), TRITONS_SIZE), 8: 0}
    ended = execute(arch, line, v={2: offset}, s=s, memory=[memory])
    assert not ended.v(10).any()
    assert "overflowed" in ended.hazards[0]


@pytest.mark.parametrize(
    ("arch", "offset", "scalar_offset", "modifier", "extra_bits"),
    [
        pytest.param("gfx942", 60, 0, "offen", 0, id="partly out of range"),
        pytest.param("gfx1250", 60, 0, "offen", 0, id="partly out of range on gfx1250"),
        pytest.param("gfx942", 0, 64, "offen", 0, id="out of range by its scalar offset"),
        pytest.param("gfx942", 0, 0, "idxen", 0, id="indexed"),
        pytest.param("gfx942", 0, 0, "offen", 1 << 63, id="swizzled"),
        pytest.param("gfx942", 0, 0, "offen", 1 << 119, id="with the lane's number"),
        pytest.param("gfx1250", 0, 0, "offen", 1 << 124, id="swizzled on gfx1250"),
        pytest.param("gfx1250", 0, 0, "offen", 1 << 125, id="checked against its stride"),
    ],
)
def test_a_buffer_access_that_is_not_modelled_is_refused(arch, offset, scalar_offset, modifier, extra_bits):
    memory = isa.tensor_of(CONTENTS)
    s = {n: word | scalars(4, 4, extra_bits)[n] for n, word in descriptor(arch, memory.data_ptr(), 64).items()}
    line = f"buffer_load_{'dwordx2' if arch in GFX9 else 'b64'} v[10:11], v2, s[4:7], s8 {modifier}"
    with pytest.raises(Unsupported):
        execute(arch, line, v={2: offset}, s={**s, 8: scalar_offset}, memory=[memory])


@pytest.mark.parametrize(
    "line",
    [
        f"global_load_dword v10, v2, s[4:5] offset:{SIZE}",
        f"buffer_store_dword v2, v2, s[4:7], 0 offen offset:{SIZE}",
        f"scratch_load_dword v10, v2, off offset:{SCRATCH}",
        "scratch_store_dword v2, v2, off offset:-4",
    ],
)
def test_an_access_outside_the_memory_is_a_fault(line):
    memory = isa.tensor_of(CONTENTS)
    s = descriptor("gfx942", memory.data_ptr(), TRITONS_SIZE)
    with pytest.raises(Fault):
        execute("gfx942", line, v={2: 0}, s=s, memory=[memory], scratch=SCRATCH)
