"""Instructions that move values between lanes, against lane-by-lane models of AMD's manuals."""

from random import Random

import isa
import pytest
from isa import ALL, EVERY_LANE, EXEC, GFX950, GFX1250, LANES, SOME_LANES

from moeverify.simulator import cross_lane

# A wave for each mask.
MASKS = [EVERY_LANE, SOME_LANES, 0x00F0_0000_0300_0000, 0]
SELECTORS = [0x0FED_CBA9_8765_4321, 0x3C3C_0719_A5F2_E8B4, 0x8888_8888_9999_9999, 0]
LANE_NUMBERS = [5, 33, 64 + 18, 3]


def waves_after(arch, line, masks=MASKS):
    """For each wave: its number, its live lanes, v0 to v2 before, and v0, v1 and s0 after."""
    rng = Random(0)
    v = {n: [[rng.getrandbits(32) for _ in range(LANES[arch])] for _ in masks] for n in range(3)}
    s = {0: 7, 4: LANE_NUMBERS[: len(masks)], 5: 0xABCD}
    for first, values in ((EXEC, masks), (2, SELECTORS[: len(masks)])):
        s |= isa.vectors(first, 2, values)
    ended = isa.run(arch, line, v=v, s=s, per_group=len(masks))
    isa.assert_refuses_unknown_modifier(arch, line, v=v, s=s, per_group=len(masks))
    for wave, mask in enumerate(masks):
        after = ended.v(0)[wave].tolist(), ended.v(1)[wave].tolist(), int(ended.s(0)[wave])
        yield wave, isa.live_lanes(arch, mask), [v[n][wave] for n in range(3)], after


def written(old, live, new):
    return [new(lane) if lane in live else value for lane, value in enumerate(old)]


def check_read_first_lane(arch, opcode):
    for _, live, (v0, v1, _), after in waves_after(arch, f"{opcode} s0, v1"):
        assert after == (v0, v1, v1[live[0] if live else 0])


def check_read_lane(arch, opcode):
    for operand in ("s4", "19"):
        for wave, _, (v0, v1, _), after in waves_after(arch, f"{opcode} s0, v1, {operand}"):
            assert after == (v0, v1, v1[LANE_NUMBERS[wave] % len(v1) if operand == "s4" else 19])


def check_write_lane(arch, opcode):
    for operands in ("s5, 19", "42, s4"):
        for wave, _, (v0, v1, _), after in waves_after(arch, f"{opcode} v0, {operands}"):
            lane, value = (19, 0xABCD) if operands == "s5, 19" else (LANE_NUMBERS[wave] % len(v0), 42)
            assert after == ([*v0[:lane], value, *v0[lane + 1 :]], v1, 7)


def check_swap(arch, opcode):
    for _, live, (v0, v1, _), after in waves_after(arch, f"{opcode} v0, v1"):
        assert after == (written(v0, live, v1.__getitem__), written(v1, live, v0.__getitem__), 7)


def check_swap_halves(arch, opcode):
    for _, live, (v0, v1, _), after in waves_after(arch, f"{opcode} v0.l, v1.h"):
        for n in live:
            v0[n], v1[n] = v0[n] & 0xFFFF0000 | v1[n] >> 16, (v0[n] & 0xFFFF) << 16 | v1[n] & 0xFFFF
        assert after == (v0, v1, 7)
    for _, live, (v0, v1, _), after in waves_after(arch, f"{opcode} v0.h, v0.l"):
        for n in live:
            v0[n] = v0[n] >> 16 | (v0[n] & 0xFFFF) << 16
        assert after == (v0, v1, 7)


def check_swap_rows(arch, opcode, distance):
    # Only gfx1250's manual says what a masked lane does: it is read, but not written.
    masks, distance = MASKS if arch in GFX1250 else [EVERY_LANE] * 2, int(distance)
    for _, live, (v0, v1, _), after in waves_after(arch, f"{opcode} v0, v1", masks):
        first, second = list(v0), list(v1)
        for lane in live:
            if lane & distance:
                first[lane] = v1[lane - distance]
            else:
                second[lane] = v0[lane + distance]
        assert after == (first, second, 7)


def check_permute_rows(arch, opcode, crosses):
    # The first bit of op_sel lets it read masked lanes.
    for modifier, masks in (("", [EVERY_LANE] * 2), ("op_sel:[1,0]", MASKS)):
        for wave, live, (v0, v1, _), after in waves_after(arch, f"{opcode} v0, v1, s2, s3 {modifier}", masks):
            for lane in live:
                v0[lane] = v1[16 * (lane // 16 ^ bool(crosses)) + isa.field(SELECTORS[wave], 4, lane % 16)]
            assert after == (v0, v1, 7)


def check_permute(arch, opcode, pulls):
    for modifier, offset in (("", 0), ("offset:12", 12)):
        line = f"{opcode} v0, v2, v1 {modifier}"
        for _, live, (v0, v1, v2), after in waves_after(arch, line):
            other = {lane: (v2[lane] + offset) // 4 % len(v0) for lane in live}
            # Of several lanes that push to one, the highest wins.
            pushed = {other[lane]: v1[lane] for lane in live}
            for lane in live:
                v0[lane] = (v1[other[lane]] if other[lane] in live else 0) if pulls else pushed.get(lane, 0)
            assert after == (v0, v1, 7)
    isa.assert_needs_wait(arch, line, "ds", "v_mov_b32 v3, v0")


SWIZZLES = {
    "swizzle(SWAP,16)": lambda lane: lane ^ 16,
    "swizzle(SWAP,2)": lambda lane: lane ^ 2,
    "swizzle(REVERSE,8)": lambda lane: lane // 8 * 8 + 7 - lane % 8,
    "swizzle(BROADCAST,8,5)": lambda lane: lane // 8 * 8 + 5,
    "swizzle(QUAD_PERM,2,0,3,3)": lambda lane: lane // 4 * 4 + (2, 0, 3, 3)[lane % 4],
    'swizzle(BITMASK_PERM,"01pip")': lambda lane: lane & 32 | 8 | (lane & 7 ^ 2),
}


def check_swizzle(arch, opcode):
    for pattern, source in SWIZZLES.items():
        line = f"{opcode} v0, v1 offset:{pattern}"
        for _, live, (v0, v1, _), after in waves_after(arch, line):
            for lane in live:
                v0[lane] = v1[source(lane)] if source(lane) in live else 0
            assert after == (v0, v1, 7), line
    isa.assert_needs_wait(arch, line, "ds", "v_mov_b32 v3, v0")


CHECKS = [
    ("v_readfirstlane_b32", ALL, check_read_first_lane),
    ("v_readlane_b32", ALL, check_read_lane),
    ("v_writelane_b32", ALL, check_write_lane),
    ("v_swap_b32", ALL, check_swap),
    ("v_swap_b16", GFX1250, check_swap_halves),
    ("v_permlane(16)_swap_b32", GFX950 + GFX1250, check_swap_rows),
    ("v_permlane(32)_swap_b32", GFX950, check_swap_rows),
    ("v_permlane(x?)16_b32", GFX1250, check_permute_rows),
    ("ds_(b?)permute_b32", ALL, check_permute),
    ("ds_swizzle_b32", ALL, check_swizzle),
]


@pytest.mark.parametrize("opcode", cross_lane.DECODERS)
def test_opcode(opcode):
    isa.check_by_table(CHECKS, opcode)
