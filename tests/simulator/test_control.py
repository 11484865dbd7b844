"""Waits, branches, barriers, the mode register and instructions that only affect timing.

Its table must cover every opcode that no other module of the simulator decodes.
"""

from functools import partial
from itertools import product

import isa
import pytest
from isa import ALL, EXEC, GFX9, GFX1250, LANES, VCC, scalars
from snippets import execute

from moeverify.simulator import (
    blocks,
    cross_lane,
    lanewise,
    lds_instructions,
    matrix,
    memory_instructions,
    minifloats,
    tensor_copies,
)
from moeverify.simulator.outcome import Trap, Unsupported

ELSEWHERE = (cross_lane, lanewise, lds_instructions, matrix, memory_instructions, minifloats, tensor_copies)
OPCODES = sorted(set(blocks.OPCODES).difference(*(module.DECODERS for module in ELSEWHERE)))
WORD = 0x01020304


def loads(arch, kind, n):
    """The nth load on a counter, and what brings its result into v(100 + n)."""
    from_lds = f"ds_load_b32 v{100 + n}, v2 offset:{4 * n}\ns_wait_dscnt 0"
    if arch in GFX9:
        starts = {"load": f"global_load_dword v{100 + n}, v2, s[4:5]", "ds": f"ds_read_b32 v{100 + n}, v2 offset:252"}
    else:
        starts = {"load": f"global_load_b32 v{100 + n}, v2, s[4:5]", "ds": f"ds_load_b32 v{100 + n}, v2 offset:252"}
    if kind == "km":
        return f"s_load_{'dword' if arch in GFX9 else 'b32'} s{40 + n}, s[4:5], 0x0", f"v_mov_b32 v{100 + n}, s{40 + n}"
    if kind == "async":
        return f"global_load_async_to_lds_b32 v2, v2, s[4:5] offset:{4 * n}", from_lds
    if kind == "tensor":
        return f"s_mov_b32 s9, {4 * n}\ntensor_load_to_lds s[8:11], s[12:19]", from_lds
    return starts[kind], f"v_mov_b32 v{100 + n}, v{100 + n}"


def in_flight_after(arch, line, kinds=None):
    """Start three loads on each counter, run the line, and count those of each whose results are still poison."""
    kinds = kinds or (("load", "ds") if arch in GFX9 else ("load", "ds", "km", "async", "tensor"))
    memory = isa.tensor_of(WORD.to_bytes(4, "little") * 64)
    # The tensor descriptor is of one dword.
    s = scalars(4, 2, memory.data_ptr()) | scalars(8, 4, 1 | memory.data_ptr() << 64 | 2 << 126) | scalars(EXEC, 2, 1)
    s |= scalars(12, 8, 2 << 16 | 1 << 48 | 1 << 80 | 1 << 112 | 1 << 128 | 1 << 160)
    starts, uses = zip(*(loads(arch, kind, n) for n, (kind, _) in enumerate(product(kinds, range(3)))), strict=True)
    code = "\n".join([*starts, line, *uses])
    ended = execute(arch, code, v={2: 0}, s=s, memory=[memory], lds=memory.numpy().tobytes())
    late = {kind: [ended.v(100 + 3 * k + n)[0, 0] != WORD for n in range(3)] for k, kind in enumerate(kinds)}
    assert all(flags == sorted(flags) for flags in late.values()), "the oldest finish first"
    return {kind: sum(flags) for kind, flags in late.items()}


def assert_leaves(arch, line, **left):
    """The counters that are not named keep all three."""
    found = in_flight_after(arch, line)
    assert found == dict.fromkeys(found, 3) | left, line


def check_gfx9_wait(arch, opcode):
    for left in range(3):
        assert_leaves(arch, f"{opcode} vmcnt({left})", load=left)
        assert_leaves(arch, f"{opcode} lgkmcnt({left})", ds=left)
    assert_leaves(arch, f"{opcode} vmcnt(2) expcnt(0) lgkmcnt(1)", load=2, ds=1)
    assert_leaves(arch, f"{opcode} expcnt(0)")
    # As a number: vmcnt in bits 0-3 and 14-15, lgkmcnt in bits 8-11.
    assert_leaves(arch, f"{opcode} 0x0172", load=2, ds=1)
    assert_leaves(arch, f"{opcode} 0x4070", ds=0)
    # Scalar loads return in any order, so only a count of 0 says that one has.
    assert [in_flight_after(arch, f"{opcode} lgkmcnt({left})", ["km"]) for left in (0, 1)] == [{"km": 0}, {"km": 3}]


def check_wait(arch, opcode, kind):
    for left in range(3):
        assert isa.stores_in_flight_after([f"{opcode} {left:#x}"]) == (left if kind == "store" else 3)
        expected = {} if kind == "store" else {kind: 3 if kind == "km" and left else left}
        assert_leaves(arch, f"{opcode} {left:#x}", **expected)


def check_double_wait(arch, opcode, kind):
    for first, ds in (0, 2), (2, 1), (1, 0):
        line = f"{opcode} {first << 8 | ds:#x}"
        assert isa.stores_in_flight_after([line]) == (first if kind == "store" else 3)
        assert_leaves(arch, line, ds=ds, **({"load": first} if kind == "load" else {}))


def assert_changes_nothing(arch, line):
    memory = isa.tensor_of(bytes(range(64)))
    state = {"v": {0: range(LANES[arch]), 1: 5}, "s": scalars(4, 2, memory.data_ptr()), "scc": True}

    def everything_after(code):
        ended = isa.run(arch, f"{code}\ns_mov_b32 s0, 1", **state, memory=[memory], lds=b"abcd")
        registers = *ended.waves.vector, *ended.waves.scalar, ended.waves.scc, ended.waves.saturates
        return [words.tolist() for words in registers], ended.lds(), memory.tolist()

    assert everything_after("") == everything_after(line), line


def check_inert(operands, arch, opcode):
    assert_changes_nothing(arch, f"{opcode} {operands}")
    assert_leaves(arch, f"{opcode} {operands}")


def check_cache_control(kind, arch, opcode):
    """No cache is modelled, but it takes its turn on a counter."""
    line = f"{opcode} {'sc1' if arch in GFX9 else 'scope:SCOPE_DEV'}"
    check_inert(line.split()[1], arch, opcode)
    isa.assert_counted(arch, line, kind)
    isa.assert_refuses_unknown_modifier(arch, line)


def check_set_register(arch, opcode):
    mode = "HW_REG_MODE" if arch in GFX9 else "HW_REG_WAVE_MODE"
    # Bit 23 makes a conversion saturate, where it would overflow to NaN.
    largest = isa.format_of("fp8", arch).largest_code
    convert = f"v_cvt_pk_fp8_f32 {'v0' if arch in GFX9 else 'v0.l'}, v1, v1"
    for values in [1], [0], [1, 0]:
        code = "\n".join([*(f"{opcode} hwreg({mode}, 23, 1), {value}" for value in values), convert])
        assert (isa.run(arch, code, v={1: 0x7F000000}).v(0)[0, 0] & 255 == largest) == values[-1]
    if arch in GFX1250:  # Kernels start with these, which affect only replay and scheduling.
        check_inert(f"hwreg({mode}, 25, 1), 1", arch, opcode)
        check_inert("hwreg(HW_REG_WAVE_SCHED_MODE, 0, 2), 2", arch, opcode)
    check_inert(f"hwreg({mode}, 2, 2), 0", arch, opcode)
    for rounding_or_denormals in "0, 2", "4, 2":
        with pytest.raises(Unsupported):
            execute(arch, f"{opcode} hwreg({mode}, {rounding_or_denormals}), 1")


def check_get_register(arch, opcode):
    # The cluster's number, which is 0 in a launch without clusters.
    assert isa.run(arch, f"{opcode} s0, hwreg(HW_REG_IB_STS2, 6, 4)", s={0: 7}).s(0) == 0
    with pytest.raises(Unsupported):
        execute(arch, f"{opcode} s0, hwreg(HW_REG_WAVE_MODE, 0, 4)")


def check_message(arch, opcode):
    check_inert("sendmsg(MSG_DEALLOC_VGPRS)", arch, opcode)
    with pytest.raises(Unsupported):
        execute(arch, f"{opcode} sendmsg(MSG_INTERRUPT)")


def check_high_registers(arch, opcode):
    """LLVM prints the register that the mode selects in a comment, and the simulator goes by that."""
    ended = isa.run(arch, f"{opcode} 0x40\nv_mov_b32 v0 /*v256*/, v1\n{opcode} 0", v={0: 1, 1: 2})
    assert (ended.v(0)[0, 0], ended.v(256)[0, 0]) == (1, 2)
    check_inert("0", arch, opcode)
    with pytest.raises(Unsupported, match="inline assembly"):
        execute(arch, f";;#ASMSTART\n{opcode} 0x40\n;;#ASMEND")


def check_trap(arch, opcode):
    with pytest.raises(Trap):
        execute(arch, f"{opcode} 2")
    isa.run(arch, f"s_branch .LBB0_1\n{opcode} 2\n.LBB0_1:")


def check_end(arch, opcode):
    memory = isa.tensor_of(bytes(2))
    store = f"global_store_{'byte' if arch in GFX9 else 'b8'} v0, v1, s[4:5]"
    state = {"v": {0: [[0], [1]], 1: 9}, "s": scalars(4, 2, memory.data_ptr()), "scc": [False, True], "groups": 2}
    isa.run(arch, f"s_cbranch_scc1 .LBB0_1\n{opcode}\n.LBB0_1:\n{store}", memory=[memory], **state)
    assert memory.tolist() == [0, 9]


def check_branch(arch, opcode, condition):
    # A wave for each combination. Of a pair of registers, a wave of 32 lanes sees only the low one.
    waves = list(product([0, 1], [0, 1 << 31, 1 << 32], [0, 1, 1 << 63]))
    scc, vcc, live = zip(*waves, strict=True)
    s = isa.vectors(VCC, 2, vcc) | isa.vectors(EXEC, 2, live) | {0: 0}
    code = f"{opcode} .LBB0_1\ns_mov_b32 s0, 1\n.LBB0_1:"
    fell_through = isa.run(arch, code, s=s, scc=scc, groups=len(waves)).s(0)
    for wave in range(len(waves)):
        has_vcc, has_lanes = (bool(mask[wave] % 2 ** LANES[arch]) for mask in (vcc, live))
        taken = {None: True, "scc0": not scc[wave], "scc1": scc[wave], "vccz": not has_vcc, "vccnz": has_vcc}
        assert fell_through[wave] != (taken | {"execz": not has_lanes, "execnz": has_lanes})[condition], waves[wave]


def check_barrier(arch, opcode):
    """The second wave writes further down the code, so only a barrier can hold the first back until it has."""
    barrier = opcode if arch in GFX9 else f"s_barrier_signal -1\n{opcode} -1"
    read, write = ("read", "write") if arch in GFX9 else ("load", "store")
    settle = isa.wait(arch, isa.counter_for(arch, "ds"))
    code = f"""
        s_cbranch_scc1 .LBB0_1
        {barrier}
        ds_{read}_b32 v1, v0
        s_branch .LBB0_2
    .LBB0_1:
        ds_{write}_b32 v0, v2
        {settle}
        {barrier}
    .LBB0_2:
    """
    ended = isa.run(arch, code, v={0: 0, 1: 1, 2: 2}, scc=[False, True], per_group=2, lds=bytes(4))
    assert ended.v(1)[:, 0].tolist() == [2, 1]
    assert_leaves(arch, barrier)
    if arch in GFX1250:
        with pytest.raises(Unsupported):
            execute(arch, f"{opcode} -3")


def check_signal(arch, opcode):
    """The wait that follows it does all the work. The barriers of clusters and named barriers are not modelled."""
    check_inert("-1", arch, opcode)
    for other in "-3", "m0":
        with pytest.raises(Unsupported):
            execute(arch, f"{opcode} {other}")


CHECKS = [
    ("s_nop|s_sleep|s_setprio", ALL, partial(check_inert, "1")),
    ("v_nop", ALL, partial(check_inert, "")),
    ("s_setprio_inc_wg|s_clause|s_wait_xcnt", GFX1250, partial(check_inert, "0x0")),
    ("s_delay_alu", GFX1250, partial(check_inert, "instid0(VALU_DEP_1) | instskip(NEXT) | instid1(SALU_CYCLE_1)")),
    ("s_wait_alu", GFX1250, partial(check_inert, "depctr_va_vdst(0) depctr_vm_vsrc(0)")),
    ("global_prefetch_b8", GFX1250, partial(check_inert, "v0, s[4:5] offset:4096 scope:SCOPE_SE")),
    ("s_waitcnt", GFX9, check_gfx9_wait),
    ("s_wait_(load|store|ds|km|async|tensor)cnt", GFX1250, check_wait),
    ("s_wait_(load|store)cnt_dscnt", GFX1250, check_double_wait),
    ("buffer_inv|buffer_wbl2", GFX9, partial(check_cache_control, "load")),
    ("global_inv", GFX1250, partial(check_cache_control, "load")),
    ("global_wb", GFX1250, partial(check_cache_control, "store")),
    ("s_setreg_imm32_b32", ALL, check_set_register),
    ("s_getreg_b32", GFX1250, check_get_register),
    ("s_sendmsg", GFX1250, check_message),
    ("s_set_vgpr_msb", GFX1250, check_high_registers),
    ("s_trap", ALL, check_trap),
    ("s_endpgm", ALL, check_end),
    ("s_branch|s_cbranch_(scc[01]|vccn?z|execn?z)", ALL, check_branch),
    ("s_barrier", GFX9, check_barrier),
    ("s_barrier_wait", GFX1250, check_barrier),
    ("s_barrier_signal", GFX1250, check_signal),
]


@pytest.mark.parametrize("opcode", OPCODES)
def test_opcode(opcode):
    isa.check_by_table(CHECKS, opcode)
