"""What only machine code shows: missing waits and barriers, races, and stray accesses. Each beside its mended twin."""

import numpy as np
import pytest
import torch
from snippets import execute

from moeverify.hooks.regions import Region
from moeverify.simulator.outcome import Fault, Unsupported

THREAD = np.arange(128).reshape(2, 64)
POISONED = 0xFFFFFFFF
# v0 is a thread's word, and v1 that of the same lane in the other wave.
WORDS = {0: 4 * THREAD, 1: 4 * (THREAD ^ 64), 2: THREAD + 1}
READ_OTHERS = "ds_read_b32 v3, v1\ns_waitcnt lgkmcnt(0)"
LOAD_OTHERS = "global_load_dword v3, v1, s[0:1]\ns_waitcnt vmcnt(0)"


def run(code, tensor=None, region=None, **shape):
    tensor = torch.arange(128, dtype=torch.int32) if tensor is None else tensor
    base = {0: tensor.data_ptr() % 2**32, 1: tensor.data_ptr() >> 32, 2: 0x7FFFFFFE, 3: 0x27000}
    return execute("gfx950", code, WORDS, base, memory=[region or tensor], lds=512, **(shape or {"per_group": 2}))


def only_hazard(ended):
    (hazard,) = ended.hazards
    return hazard


@pytest.mark.parametrize(
    ("code", "mend", "hazard", "answer"),
    [
        ("ds_write_b32 v0, v2\n{}\n" + READ_OTHERS, "s_barrier", "missing barrier", (THREAD ^ 64) + 1),
        ("{}\ns_barrier\n" + READ_OTHERS, "ds_write_b32 v0, v2", "LDS that nothing has written", (THREAD ^ 64) + 1),
        ("global_store_dword v0, v2, s[0:1]\n{}\n" + LOAD_OTHERS, "s_barrier", "a race", (THREAD ^ 64) + 1),
        (
            "v_readfirstlane_b32 m0, v0\nbuffer_load_dword v0, s[0:3], 0 offen lds\n{}\ns_barrier\n" + READ_OTHERS,
            "s_waitcnt vmcnt(0)",
            "missing wait",
            THREAD ^ 64,
        ),
        (
            "v_readfirstlane_b32 m0, v0\nbuffer_load_dword v0, s[0:3], 0 offen lds\ns_waitcnt vmcnt(0)\n{}\n"
            + READ_OTHERS,
            "s_barrier",
            "missing barrier",
            THREAD ^ 64,
        ),
    ],
)
def test_a_read_that_comes_too_early_gives_poison(code, mend, hazard, answer):
    faulty, mended = run(code.format("")), run(code.format(mend))
    assert hazard in only_hazard(faulty)
    assert (faulty.v(3) == POISONED).all()
    assert mended.hazards == []
    assert (mended.v(3) == answer).all()


def test_a_wave_may_read_its_own_writes():
    ended = run("ds_write_b32 v0, v2\nds_read_b32 v3, v0\ns_waitcnt lgkmcnt(0)")
    assert (ended.hazards, ended.v(3).tolist()) == ([], (THREAD + 1).tolist())


def test_only_the_load_that_is_still_in_flight_is_poison():
    loads = "global_load_dword v3, v0, s[0:1]\nglobal_load_dword v4, v1, s[0:1]\ns_waitcnt vmcnt(1)"
    ended = run(f"{loads}\nv_mov_b32 v5, v3\nv_mov_b32 v6, v4\ns_waitcnt vmcnt(0)")
    assert "missing wait" in only_hazard(ended)
    assert (ended.v(5) == THREAD).all()
    assert np.isnan(ended.v(6).view(np.float32)).all()
    assert (ended.v(4) == THREAD ^ 64).all()


def test_overwriting_what_another_wave_may_still_be_reading_is_a_fault():
    code = f"ds_write_b32 v0, v2\ns_barrier\n{READ_OTHERS}\n{{}}\nds_write_b32 v0, v0"
    assert run(code.format("s_barrier")).hazards == []
    with pytest.raises(Fault, match="overwrites LDS that another wave reads"):
        run(code.format(""))


@pytest.mark.parametrize("store", ["ds_write_b32 v4, {}", "global_store_dword v4, {}, s[0:1]"])
def test_two_writers_race_only_if_they_disagree(store):
    code = f"v_and_b32 v4, 255, v0\n{store}"
    assert run(code.format("v4")).hazards == []
    assert "another value" in only_hazard(run(code.format("v2")))


def test_a_barrier_does_not_order_two_workgroups():
    code = f"global_store_dword v0, v2, s[0:1]\ns_barrier\n{LOAD_OTHERS}"
    assert "a race" in only_hazard(run(code, groups=2))


def test_a_workgroup_that_spins_lets_the_one_that_it_waits_for_run():
    flag = torch.zeros(128, dtype=torch.int32)
    code = """v_readfirstlane_b32 s4, v0
        v_mov_b32 v4, 0
        s_cmp_eq_u32 s4, 0
        s_cbranch_scc0 .LBB0_2
        .LBB0_1: global_load_dword v3, v4, s[0:1] sc0 sc1
        s_waitcnt vmcnt(0)
        v_cmp_eq_u32 vcc, 0, v3
        s_cbranch_vccnz .LBB0_1
        s_endpgm
        .LBB0_2: v_mov_b32 v5, 1
        global_atomic_add v4, v5, s[0:1]"""
    assert run(code, flag, groups=2).hazards == []
    assert flag[0] == 64


def test_a_stray_access_names_its_line_and_its_tensor():
    source = '.file 1 "/a" "mine.py"\n.loc 1 12 3\n'
    with pytest.raises(Fault, match=r"mine.py:12: reads 4 bytes past the end of tensor 0"):
        run(source + "global_load_dword v3, v0, s[0:1] offset:4")
    with pytest.raises(Fault, match="writes 4 bytes before the start"):
        run("global_store_dword v0, v2, s[0:1] offset:-4")
    view = torch.zeros(256, dtype=torch.int32)[::2]
    with pytest.raises(Fault, match="a gap between the strided elements of rows"):
        run("global_load_dword v3, v0, s[0:1]", view, Region.of_operand(view, "rows"))


def test_unwritten_memory_is_followed_byte_by_byte():
    tensor = torch.zeros(128, dtype=torch.int32)

    def after(store):
        region = Region("scratch", tensor.data_ptr(), 512, unwritten=np.ones(512, np.uint8))
        return run(f"{store} v0, v2, s[0:1]\nglobal_load_dword v3, v0, s[0:1]", tensor, region).hazards

    assert after("global_store_dword") == []
    assert "scratch that nothing has written" in after("global_store_short")[0]


def test_dead_code_is_not_refused_and_live_code_is():
    code = "s_cmp_eq_u32 s2, {}\ns_cbranch_scc1 .LBB0_1\nv_no_such_thing v0, v0\n.LBB0_1: v_mov_b32 v3, 7"
    assert (run(code.format("s2")).v(3) == 7).all()
    with pytest.raises(Unsupported, match="the instruction v_no_such_thing"):
        run(code.format("s3"))


def test_instructions_count_for_each_wave_and_bytes_for_each_lane():
    code = """s_mov_b64 exec, 0xffff
        global_load_dword v3, v0, s[0:1]
        s_waitcnt vmcnt(0)
        global_store_short v0, v3, s[0:1]
        ds_write_b32 v0, v3
        scratch_store_dword off, v3, off
        s_mov_b64 exec, -1
        v_readfirstlane_b32 s4, v0
        s_cmp_eq_u32 s4, 0
        s_cbranch_scc1 .LBB0_1
        v_mfma_f32_16x16x16_bf16 v[4:7], v[0:1], v[0:1], 0
        .LBB0_1: s_nop 0"""
    assert vars(run(code, per_group=2, scratch=4).counters) == {
        "matrix_instructions": 1,
        "matrix_flops": 2 * 16**3,
        "vector_instructions": 2,
        "scalar_instructions": 6,
        "lds_instructions": 2,
        "memory_instructions": 6,
        "bytes_read": 32 * 4,
        "bytes_written": 32 * 2,
        "scratch_bytes": 32 * 4,
    }


@pytest.mark.parametrize(("load", "capacity"), [("global_load_dword v{}, v0, s[0:1]", 63), ("ds_read_b32 v{}, v0", 15)])
def test_a_full_counter_is_as_good_as_a_wait(load, capacity):
    def after(younger):
        loads = [load.format(3), *(load.format(5 + n) for n in range(younger))]
        return run("\n".join(["ds_write_b32 v0, v2", *loads, "v_mov_b32 v4, v3", "s_waitcnt vmcnt(0) lgkmcnt(0)"]))

    assert "missing wait" in only_hazard(after(capacity - 1))
    assert after(capacity).hazards == []


@pytest.mark.parametrize(("elements", "error"), [(255, Unsupported), (254, Fault)])
def test_swapping_a_word_that_is_half_outside_is_not_blamed(elements, error):
    tensor = torch.zeros(elements, dtype=torch.bfloat16)
    with pytest.raises(error):
        run("global_load_dword v3, v0, s[0:1]\nglobal_atomic_cmpswap v0, v[2:3], s[0:1]", tensor)
    with pytest.raises(Fault):
        run("global_load_dword v3, v0, s[0:1]", tensor)


def test_a_mask_is_made_from_flags_in_either_memory_order():
    ended = run("s_nop 0")
    ended.waves.set_mask(4, np.asfortranarray(THREAD % 3 == 0))
    assert (ended.s(4).tolist(), ended.s(5).tolist()) == ([0x49249249, 0x24924924], [0x92492492, 0x49249249])
