"""Where lanewise instructions read their sources and put their results, in each encoding."""

import operator
import re

import numpy as np
import pytest
from isa_floats import add, fma, greatest, mixed, multiply
from isa_integers import MODELS, multiply_add
from isa_trials import LANES, assembles, check, require
from snippets import execute

from moeverify.simulator.outcome import Unsupported

GFX9, GFX950, GFX1250 = "gfx942", "gfx950", "gfx1250"


def same(*sources):
    return sources if len(sources) > 1 else sources[0]


def unit(value):
    return min(value, 1.0) if value > 0 else 0.0


def within(low, high, compute):
    return lambda *sources: min(max(compute(*sources), low), high)


def twice(compute):
    """For a layout that lists the low result's sources and then the high one's."""
    return lambda *sources: (compute(*sources[: len(sources) // 2]), compute(*sources[len(sources) // 2 :]))


def table(*rows):
    return [pytest.param(*row, id=f"{row[0]} {row[1]}") for row in rows]


MIX = "v0, v4, v8, v12 op_sel:[1,0,0] op_sel_hi:[1,1,0]"
PK_F16 = "v0.l:f16 v0.h:f16 ="
# fmt: off
SDWA = table(
    (GFX9, "v_add_u32_sdwa v0, sext(v4), v8 src0_sel:BYTE_2 src1_sel:WORD_1", "v0:u32 = v4.b2:i8 v8.h:u16",
     operator.add),
    (GFX9, "v_sub_u32_sdwa v0, s4, sext(v8) src0_sel:BYTE_1 src1_sel:WORD_0", "v0:u32 = s4.b1:u8 v8.l:i16",
     operator.sub),
    (GFX9, "v_add_u16_sdwa v0, sext(v4), v8 src0_sel:BYTE_3", "v0:u16 = v4.b3:i8 v8:u16", operator.add),
    (GFX9, "v_or_b32_sdwa v0, -2, v8 src0_sel:WORD_1", "v0:u32 = 0xffff:u32 v8:u32", operator.or_),
    (GFX9, "v_mul_f16_sdwa v0, -v4, |v8| dst_sel:WORD_1 src0_sel:WORD_1", "v0.h:f16 = v4.h:f16 v8.l:f16",
     lambda a, b: multiply(-a, abs(b))),
    (GFX9, "v_add_f16_sdwa v0, v4, 1.0 clamp dst_sel:WORD_0", "v0.l:f16 = v4:f16", lambda a: unit(add(a, 1.0))),
    (GFX9, "v_cvt_f32_f16_sdwa v0, v4 src0_sel:WORD_1", "v0:f32 = v4.h:f16", same),
    (GFX950, "v_cvt_f32_bf16_sdwa v0, v4 src0_sel:WORD_1", "v0:f32 = v4.h:bf16", same),
    (GFX9, "v_cvt_f32_i32_sdwa v0, sext(v4) src0_sel:BYTE_1", "v0:f32 = v4.b1:i8", same),
    (GFX9, "v_cmp_lt_i16_sdwa s[0:1], sext(v4), v8 src0_sel:BYTE_0 src1_sel:WORD_1", "s0:flag = v4.b0:i8 v8.h:i16",
     operator.lt),
    (GFX9, "v_cndmask_b32_sdwa v0, v4, v8, vcc src1_sel:WORD_1", "v0:u32 = v4:u32 v8.h:u16 vcc:flag",
     lambda a, b, flag: b if flag else a),
    (GFX9, "v_sub_co_u32_sdwa v0, vcc, v4, v8 src0_sel:BYTE_0 src1_sel:BYTE_3", "v0:u32 vcc:flag = v4.b0:u8 v8.b3:u8",
     lambda a, b: (a - b, a < b)),
)
HALVES = table(
    (GFX9, "v_fma_f16 v0, v4, v8, v12 op_sel:[1,0,1,1]", "v0.h:f16 = v4.h:f16 v8.l:f16 v12.h:f16", fma),
    (GFX9, "v_mad_u16 v0, v4, s8, v12 op_sel:[0,1,0,0]", "v0.l:u16 = v4.l:u16 s8.h:u16 v12.l:u16", multiply_add),
    (GFX9, "v_mad_i32_i16 v0, v4, v8, v12 op_sel:[1,0,0,0]", "v0:i32 = v4.h:i16 v8.l:i16 v12:i32", multiply_add),
    (GFX9, "v_sub_i16 v0, v4, v8 op_sel:[0,1,1]", "v0.h:i16 = v4.l:i16 v8.h:i16", operator.sub),
    (GFX9, "v_pack_b32_f16 v0, v4, -v8 op_sel:[1,0,0]", f"{PK_F16} v4.h:f16 v8.l:f16", lambda a, b: (a, -b)),
    (GFX1250, "v_sub_nc_u16 v0.h, v0.l, v8.h op_sel:[0,1,1]", "v0.h:u16 = v0.l:u16 v8.h:u16", operator.sub),
    (GFX1250, "v_sub_nc_u16 v0.l, v4.l, s8 op_sel:[0,1,0]", "v0.l:u16 = v4.l:u16 s8.h:u16", operator.sub),
    (GFX1250, "v_add_f16_e64 v0.h, -v4.h, |v8.l|", "v0.h:f16 = v4.h:f16 v8.l:f16", lambda a, b: add(-a, abs(b))),
    (GFX1250, "v_fmac_f16 v0.h, v4.l, v8.h", "v0.h:f16 = v4.l:f16 v8.h:f16 v0.h:f16", fma),
    (GFX1250, "v_cvt_f16_f32 v0.h, v4", "v0.h:f16 = v4:f32", same),
    (GFX1250, "v_cvt_f32_bf16 v0, v4.h", "v0:f32 = v4.h:bf16", same),
    (GFX1250, "v_cvt_f32_f16_e64 v0, s4 op_sel:[1,0]", "v0:f32 = s4.h:f16", same),
    (GFX1250, "v_mov_b16 v0.l, v0.h", "v0.l:u16 = v0.h:u16", same),
    (GFX1250, "v_cmp_lt_i16_e64 s0, v4.h, v8.l", "s0:flag = v4.h:i16 v8.l:i16", operator.lt),
    (GFX1250, "v_cmp_lt_i16_e64 s0, v4.l, s8 op_sel:[0,1]", "s0:flag = v4.l:i16 s8.h:i16", operator.lt),
    (GFX1250, "v_cndmask_b16 v0.h, -v4.h, v8.l, s12", "v0.h:u16 = v4.h:u16 v8.l:u16 s12:flag",
     lambda a, b, flag: b if flag else a ^ 0x8000),
    (GFX1250, "v_alignbit_b32 v0, v4, v8, v12.h", "v0:u32 = v4:u32 v8:u32 v12.h:u16", MODELS["v_alignbit_b32"][1]),
)
SIGNS_AND_CLAMPS = table(
    (GFX9, "v_fma_f32 v0, -v4, |v8|, -|s12|", "v0:f32 = v4:f32 v8:f32 s12:f32",
     lambda a, b, c: fma(-a, abs(b), -abs(c))),
    (GFX9, "v_add_f64 v[0:1], -v[4:5], |v[8:9]|", "v0:f64 = v4:f64 v8:f64", lambda a, b: add(-a, abs(b))),
    (GFX9, "v_mul_f32_e64 v0, neg(2.0), abs(v8)", "v0:f32 = v8:f32", lambda b: multiply(-2.0, abs(b))),
    (GFX9, "v_cndmask_b32_e64 v0, -v4, |v8|, vcc", "v0:u32 = v4:u32 v8:u32 vcc:flag",
     lambda a, b, flag: b % 2**31 if flag else a ^ 2**31),
    (GFX9, "v_cmp_gt_f32_e64 vcc, |v4|, -v8", "vcc:flag = v4:f32 v8:f32", lambda a, b: abs(a) > -b),
    (GFX950, "v_cvt_pk_bf16_f32 v0, -v4, |v8|", "v0.l:bf16 v0.h:bf16 = v4:f32 v8:f32", lambda a, b: (-a, abs(b))),
    (GFX9, "v_fma_f32 v0, v4, v8, v12 clamp", "v0:f32 = v4:f32 v8:f32 v12:f32", lambda *a: unit(fma(*a))),
    (GFX9, "v_max_f16_e64 v0, v4, v4 clamp", "v0:f16 = v4:f16", unit),
    (GFX9, "v_cvt_f32_i32_e64 v0, v4 clamp", "v0:f32 = v4:i32", unit),
    (GFX9, "v_add_u32_e64 v0, v4, v8 clamp", "v0:u32 = v4:u32 v8:u32", within(0, 2**32 - 1, operator.add)),
    (GFX9, "v_subrev_u16_e64 v0, v4, v8 clamp", "v0:u16 = v8:u16 v4:u16", within(0, 2**16 - 1, operator.sub)),
    (GFX9, "v_add_i16 v0, v4, v8 clamp", "v0.l:i16 = v4:i16 v8:i16", within(-(2**15), 2**15 - 1, operator.add)),
    (GFX1250, "v_sub_nc_u32_e64 v0, v4, 8 clamp", "v0:u32 = v4:u32 8:u32", within(0, 2**32 - 1, operator.sub)),
    (GFX1250, "v_sub_nc_i32 v0, v4, v8 clamp", "v0:i32 = v4:i32 v8:i32", within(-(2**31), 2**31 - 1, operator.sub)),
)
PACKED = table(
    (GFX9, "v_pk_add_f16 v0, v0, v8 op_sel:[1,0] op_sel_hi:[0,0] neg_lo:[1,0] neg_hi:[0,1]",
     f"{PK_F16} v0.h:f16 v0.l:f16 v8.l:f16", lambda high, low, b: (add(-high, b), add(low, -b))),
    (GFX9, "v_pk_mul_f16 v0, v4, v8 clamp", f"{PK_F16} v4.l:f16 v8.l:f16 v4.h:f16 v8.h:f16",
     twice(lambda a, b: unit(multiply(a, b)))),
    (GFX9, "v_pk_sub_i16 v0, v4, v8 clamp", "v0.l:i16 v0.h:i16 = v4.l:i16 v8.l:i16 v4.h:i16 v8.h:i16",
     twice(within(-(2**15), 2**15 - 1, operator.sub))),
    (GFX9, "v_pk_add_f16 v0, v4, 2.0", f"{PK_F16} v4.l:f16 0x4000:f16 v4.h:f16 0:f16", twice(add)),
    (GFX9, "v_pk_add_f16 v0, v4, 2.0 op_sel_hi:[1,0]", f"{PK_F16} v4.l:f16 0x4000:f16 v4.h:f16 0x4000:f16", twice(add)),
    (GFX1250, "v_pk_add_f16 v0, 0x3c004200, v4", f"{PK_F16} v4.l:f16 0x4200:f16 v4.h:f16 0x3c00:f16", twice(add)),
    (GFX9, "v_pk_lshlrev_b16 v0, 3, v4 op_sel_hi:[0,1]", "v0.l:u16 v0.h:u16 = v4.l:u16 v4.h:u16",
     twice(lambda a: a << 3)),
    (GFX1250, "v_pk_mul_bf16 v0, v4, 2.0 op_sel:[0,1]", "v0.l:bf16 v0.h:bf16 = v4.l:bf16 v4.h:bf16",
     twice(lambda a: multiply(a, 2.0))),
    (GFX9, "v_pk_mul_f32 v[0:1], v[0:1], s[8:9] op_sel:[1,1] op_sel_hi:[0,0] neg_hi:[1,0]",
     "v0:f32 v1:f32 = v1:f32 s9:f32 v0:f32 s8:f32", lambda a, b, c, d: (multiply(a, b), multiply(-c, d))),
    (GFX9, "v_pk_add_f32 v[0:1], v[4:5], 1.0 op_sel_hi:[1,0]", "v0:f32 v1:f32 = v4:f32 v5:f32",
     twice(lambda a: add(a, 1.0))),
    (GFX1250, "v_pk_add_f32 v[0:1], 0x40400000, v[4:5]", "v0:f32 v1:f32 = v4:f32 v5:f32", twice(lambda a: add(a, 3.0))),
    (GFX9, "v_pk_mov_b32 v[0:1], v[0:1], v[0:1] op_sel:[1,0]", "v0:u32 v1:u32 = v1:u32 v0:u32", same),
    (GFX9, "v_pk_mov_b32 v[0:1], s[4:5], s[4:5] op_sel:[0,1]", "v0:u32 v1:u32 = s4:u32 s5:u32", same),
)
MIXED = table(
    (GFX9, f"v_fma_mix_f32 {MIX}", "v0:f32 = v4.h:f16 v8.l:f16 v12:f32", fma),
    (GFX9, f"v_fma_mixhi_f16 {MIX} clamp", "v0.h:f16 = v4.h:f16 v8.l:f16 v12:f32", lambda *a: unit(mixed(*a))),
    (GFX1250, f"v_fma_mix_f32_bf16 {MIX}", "v0:f32 = v4.h:bf16 v8.l:bf16 v12:f32", fma),
    (GFX1250, f"v_fma_mixlo_bf16 {MIX}", "v0.l:bf16 = v4.h:bf16 v8.l:bf16 v12:f32", mixed),
    (GFX9, "v_fma_mixlo_f16 v0, -v4, 2.0, |v12| op_sel:[0,0,1] op_sel_hi:[1,0,1]", "v0.l:f16 = v4.l:f16 v12.h:f16",
     lambda a, c: mixed(-a, 2.0, abs(c))),
    (GFX9, "v_fma_mix_f32 v0, v4, 1.0, v12 op_sel_hi:[1,1,0]", "v0:f32 = v4.l:f16 v12:f32", add),
    (GFX1250, "v_fma_mix_f32_bf16 v0, v4, 1.0, v12 op_sel:[0,1,0] op_sel_hi:[1,1,0]", "v0:f32 = v4.l:bf16 v12:f32",
     add),
)
# Each reads what the other writes.
DUAL = table(
    (GFX1250, "v_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v1, v0", "v0:u32 v1:u32 = v1:u32 v0:u32", same),
    (GFX1250, "v_dual_fmac_f32 v0, v1, v4 :: v_dual_fmac_f32 v1, v0, v5", "v0:f32 v1:f32 = v0:f32 v1:f32 v4:f32 v5:f32",
     lambda x, y, a, b: (fma(y, a, x), fma(x, b, y))),
    (GFX1250, "v_dual_cndmask_b32 v0, v1, v4 :: v_dual_add_nc_u32 v1, 0x1234, v1",
     "v0:u32 v1:u32 = v1:u32 v4:u32 vcc:flag", lambda y, a, flag: (a if flag else y, y + 0x1234)),
    (GFX1250, "v_dual_max_num_f32 v0, -v1, v4 :: v_dual_bitop2_b32 v1, s8, v5 bitop3:0x54",
     "v0:f32 v1:u32 = v1:f32 v4:f32 s8:u32 v5:u32", lambda y, a, b, c: (greatest(-y, a), b | c)),
)
MASKS = table(
    (GFX9, "v_addc_co_u32 v0, vcc, v4, v8, vcc", "v0:u32 vcc:flag = v4:u32 v8:u32 vcc:flag",
     MODELS["v_addc_co_u32"][1]),
    (GFX1250, "v_add_co_u32 v0, null, v4, v8", "v0:u32 = v4:u32 v8:u32", operator.add),
    (GFX1250, "v_add_co_ci_u32_e64 v0, null, 0, 0, s4", "v0:u32 = s4:flag", same),
    (GFX9, "v_cmp_eq_u32_e64 s[0:1], 0, 0", "s0:flag = 1:u32", same),
    (GFX9, "v_mov_b64 v[0:1], s[4:5]", "v0:u64 = s4:u64", same),
    # Only the lanes that the comparison leaves on go on.
    (GFX1250, "v_cmpx_lt_i32 v4, v8\nv_mov_b32 v0, 7", "v0:u32 exec:flag = v4:i32 v8:i32 v0:u32",
     lambda a, b, old: (7 if a < b else old, a < b)),
    (GFX1250, "v_cmpx_lt_i32_dpp v4, v8 quad_perm:[0,1,2,3]\nv_mov_b32 v0, 7",
     "v0:u32 exec:flag = v4:i32 v8:i32 v0:u32", lambda a, b, old: (7 if a < b else old, a < b)),
)
SATURATING = table(
    (GFX9, "v_cvt_f16_f32 v0, v4", "v0:f16 = v4:f32", same),
    (GFX9, "v_cvt_f16_u16 v0, v4", "v0:f16 = v4:u16", same),
    (GFX9, "v_add_f16 v0, v4, v8", "v0:f16 = v4:f16 v8:f16", add),
    (GFX9, "v_rcp_f16 v0, v4", "v0:f16 = v4:f16", MODELS["v_rcp_f16"][1]),
    (GFX9, "v_exp_f16 v0, v4", "v0:f16 = v4:f16", MODELS["v_exp_f16"][1]),
    (GFX9, "v_mul_f32 v0, v4, v8", "v0:f32 = v4:f32 v8:f32", multiply),
    (GFX9, "v_pk_mul_f16 v0, v4, v8", f"{PK_F16} v4.l:f16 v8.l:f16 v4.h:f16 v8.h:f16", twice(multiply)),
    (GFX9, f"v_fma_mixlo_f16 {MIX}", "v0.l:f16 = v4.h:f16 v8.l:f16 v12:f32", mixed),
    (GFX950, "v_cvt_pk_f16_f32 v0, v4, v8", f"{PK_F16} v4:f32 v8:f32", same),
    (GFX1250, "v_fma_f16 v0.h, v4.l, v8.l, v12.l", "v0.h:f16 = v4:f16 v8:f16 v12:f16", fma),
    (GFX1250, "s_mul_f16 s0, s4, s8", "s0:f16 = s4:f16 s8:f16", multiply),
    (GFX1250, "v_pk_mul_bf16 v0, v4, v8", "v0.l:bf16 v0.h:bf16 = v4.l:bf16 v8.l:bf16 v4.h:bf16 v8.h:bf16",
     twice(multiply)),
)
# fmt: on


@pytest.mark.parametrize(
    ("arch", "code", "layout", "compute"), SDWA + HALVES + SIGNS_AND_CLAMPS + PACKED + MIXED + DUAL + MASKS
)
def test_encoding(arch, code, layout, compute):
    check(arch, code, layout, compute, count=256)
    check(arch, code, layout, compute, count=128, is_masked=True)


@pytest.mark.parametrize(("arch", "code", "layout", "compute"), SATURATING)
def test_in_the_saturating_mode_only_a_true_infinity_is_infinite(arch, code, layout, compute):
    check(arch, code, layout, compute, saturating=True)


@pytest.mark.parametrize(
    ("name", "part", "shift", "bits"),
    [("WORD_0", "l", 0, 16), ("WORD_1", "h", 16, 16), *((f"BYTE_{n}", f"b{n}", 8 * n, 8) for n in range(4))],
)
def test_sdwa_field(name, part, shift, bits):
    read = f"v_mov_b32_sdwa v0, {{}} src0_sel:{name}"
    check(GFX9, read.format("v4"), f"v0:u32 = v4.{part}:u{bits}", same, count=128)
    check(GFX9, read.format("sext(v4)"), f"v0:u32 = v4.{part}:i{bits}", same, count=128)
    write = f"v_mov_b32_sdwa v0, v4 dst_sel:{name} dst_unused:UNUSED_"
    check(GFX9, write + "PRESERVE", f"v0.{part}:u{bits} = v4:u32", same, count=128)
    check(GFX9, write + "PAD", "v0:u32 = v4:u32", lambda a: a % 2**bits << shift, count=128)


@pytest.mark.parametrize(
    ("arch", "code", "results", "bits"),
    [
        (GFX9, "v_mov_b32 v0, -16", "v0:u32", 0xFFFFFFF0),
        (GFX9, "v_mov_b32 v0, -4.0", "v0:u32", 0xC0800000),
        (GFX9, "v_mov_b32 v0, 0.15915494", "v0:u32", 0x3E22F983),
        (GFX9, "v_add_f32_e64 v0, 64, 1", "v0:u32", 65),
        (GFX9, "v_mul_f16_e64 v0, 0.15915494, 1.0", "v0:u32", 0x3118),
        (GFX9, "v_cvt_f32_f16 v0, 0x4200", "v0:u32", 0x40400000),
        (GFX9, "v_add_u16_e64 v0, -2, 1", "v0:u32", 0xFFFF),
        (GFX9, "v_pack_b32_f16 v0, 1.0, -2.0", "v0:u32", 0xC0003C00),
        (GFX1250, "v_pack_b32_f16 v0, 0x4200, 0.5", "v0:u32", 0x38004200),
        (GFX1250, "s_add_f16 s0, 1.0, 0x4000", "s0:u32", 0x4200),
        (GFX1250, "s_pack_ll_b32_b16 s0, 0x12345678, -1", "s0:u32", 0xFFFF5678),
        (GFX1250, "v_cvt_f32_bf16_e64 v0, 2.0 op_sel:[1,0]", "v0:u32", 0x40000000),
        (GFX9, "s_mov_b64 s[0:1], -2", "s0:u64", 2**64 - 2),
        (GFX9, "s_mov_b64 s[0:1], 0x80000000", "s0:u64", 2**31),
        (GFX9, "s_mov_b64 s[0:1], 1.0", "s0:u64", 0x3FF << 52),
        (GFX9, "v_mov_b64 v[0:1], 0.15915494309189532", "v0:u64", 0x3FC45F306DC9C882),
        (GFX9, "s_ashr_i64 s[0:1], 0xffffffffffffff00, 4", "s0:u64 scc:flag", (2**64 - 16, 1)),
        (GFX9, "v_add_f64 v[0:1], 1, 2", "v0:u64", 3),
        # A literal of 32 bits is the high half of an fp64 number.
        (GFX9, "v_cvt_f32_f64 v0, 0xc0590000", "v0:u32", 0xC2C80000),
        (GFX1250, "v_mul_f64_e64 v[0:1], 0x40590000, 1.0", "v0:u64", 0x40590000 << 32),
        (GFX1250, "v_cvt_f32_f64 v0, 0x400921fb54442d18", "v0:u32", 0x40490FDB),
        (GFX1250, "v_cvt_f32_f64 v0, lit64(0x40590000)", "v0:u32", 0),
        (GFX1250, "s_mov_b64 s[0:1], 0x123456789abcdef0", "s0:u64", 0x123456789ABCDEF0),
        (GFX1250, "s_add_nc_u64 s[0:1], lit64(0xffffffff), 1", "s0:u64", 2**32),
        (GFX1250, "v_mov_b64 v[0:1], 0xffffffffffffff00", "v0:u64", 2**64 - 256),
    ],
)
def test_constant(arch, code, results, bits):
    check(arch, code, f"{results} = 0:u32", lambda _: bits, count=64)


def in_row(place):
    return lambda lane: lane // 16 * 16 + place(lane % 16) if 0 <= place(lane % 16) < 16 else None


# The lane that a lane reads.
ROW_PATTERNS = {
    "quad_perm:[2,0,3,3]": lambda lane: lane // 4 * 4 + (2, 0, 3, 3)[lane % 4],
    "row_shl:3": in_row(lambda n: n + 3),
    "row_shr:15": in_row(lambda n: n - 15),
    "row_ror:5": in_row(lambda n: (n + 11) % 16),
    "row_mirror": in_row(lambda n: 15 - n),
    "row_half_mirror": in_row(lambda n: 7 - n if n < 8 else 23 - n),
}
PATTERNS = {
    GFX9: ROW_PATTERNS
    | {
        "row_newbcast:9": in_row(lambda n: 9),
        "row_bcast:15": lambda lane: (None, 15, 31, 47)[lane // 16],
        "row_bcast:31": lambda lane: (None, 31)[lane // 32],
        "wave_shl:1": lambda lane: lane + 1 if lane < 63 else None,
        "wave_shr:1": lambda lane: lane - 1 if lane else None,
        "wave_rol:1": lambda lane: lane + 1 if lane < 63 else 0,
        "wave_ror:1": lambda lane: lane - 1 if lane else 63,
    },
    GFX1250: ROW_PATTERNS | {"row_share:9": in_row(lambda n: 9), "row_xmask:6": in_row(lambda n: n ^ 6)},
}


@pytest.mark.parametrize(("arch", "pattern"), [(arch, pattern) for arch in PATTERNS for pattern in PATTERNS[arch]])
@pytest.mark.parametrize(("rows", "banks"), [(15, 15), (0b1010, 0b0111)])
@pytest.mark.parametrize("bound", ["", "bound_ctrl:0", "bound_ctrl:1"])
def test_dpp(arch, pattern, rows, banks, bound):
    """The destination is also the source that is permuted. In the second wave, some lanes are off."""
    lanes, opcode = LANES[arch], "v_sub_u32" if arch == GFX9 else "v_sub_nc_u32"
    code = f"{opcode}_dpp v0, v0, v1 {pattern} row_mask:{rows:#x} bank_mask:{banks:#x} {bound}"
    assert assembles(arch, code)
    # gfx9's assembler sets the bit for either number.
    reads_zero = bound == "bound_ctrl:1" or (bound and arch == GFX9)
    a, b, masks = [1000 * (n + 1) for n in range(lanes)], list(range(lanes)), (2**32 - 1, 0x5DEECE6D)
    ended = execute(arch, f"{code}\nv_mov_b32 v1, 0", {0: a, 1: b}, {126: masks, 127: masks}, groups=2)
    for wave, mask in enumerate(masks):
        is_on, wanted = [mask >> lane % 32 & 1 for lane in range(lanes)], list(a)
        for lane in range(lanes):
            origin = PATTERNS[arch][pattern](lane)
            has_source = origin is not None and is_on[origin]
            if is_on[lane] and rows >> lane // 16 & 1 and banks >> lane % 16 // 4 & 1 and (has_source or reads_zero):
                wanted[lane] = ((a[origin] if has_source else 0) - b[lane]) % 2**32
        assert ended.v(0)[wave].tolist() == wanted
        # Its masks end with the instruction.
        assert ended.v(1)[wave].tolist() == [0 if is_on[lane] else b[lane] for lane in range(lanes)]


@pytest.mark.parametrize(
    ("arch", "code", "wanted"),
    [
        (GFX9, "v_mov_b64_dpp v[0:1], v[4:5] row_newbcast:2", lambda lane: lane // 16 * 16 + 2),
        (GFX9, "v_add_co_u32_dpp v0, vcc, v4, v5 row_mirror", lambda lane: (lane ^ 15) + (lane << 16)),
        (GFX9, "v_sub_f32_dpp v0, -v4, v6 row_mirror", lambda lane: 2**31 + (lane ^ 15)),
        (GFX1250, "v_add3_u32_e64_dpp v0, v4, v5, 1 row_xmask:1", lambda lane: (lane ^ 1) + (lane << 16) + 1),
        (GFX1250, "v_mov_b32 v0, 0\nv_mov_b16_dpp v0.l, v5.h row_xmask:1", lambda lane: lane ^ 1),
        (GFX1250, "v_cmp_ge_u32_dpp vcc_lo, v4, v6 row_shr:1\nv_mov_b32 v0, vcc_lo", lambda lane: 0xFFFEFFFE),
    ],
)
def test_dpp_with_other_operands(arch, code, wanted):
    require(arch, code)
    lanes = np.arange(LANES[arch])
    assert execute(arch, code, {4: lanes, 5: lanes << 16, 6: 0}).v(0)[0].tolist() == [*map(wanted, lanes)]


@pytest.mark.parametrize(
    ("arch", "code", "named"),
    [
        (GFX9, "v_add_f32_e64 v0, v4, v8 mul:2", "mul"),
        (GFX9, "v_add_f32_e64 v0, v4, v8 div:2", "div"),
        (GFX9, "v_mad_u32_u24 v0, v4, v8, v12 clamp", "clamp"),
        (GFX9, "v_add_co_u32_e64 v0, vcc, v4, v8 clamp", "clamp"),
        (GFX9, "v_pk_mad_i16 v0, v4, v8, v12 clamp", "clamp"),
        (GFX9, "v_cvt_pkrtz_f16_f32 v0, v4, v8 clamp", "clamp"),
        (GFX9, "v_pk_add_u16 v0, v4, v8 neg_lo:[1,0]", "neg_lo"),
        (GFX9, "v_mov_b32_sdwa v0, v4 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT", "UNUSED_SEXT"),
        (GFX9, "v_cmpx_lt_u32 vcc, v4, v8", "3 operands"),
        (GFX9, "v_mov_b32 v0, src_scc", "1 operands"),
        (GFX9, "s_ashr_i64 s[0:1], 0x80000000, 1", "0x80000000"),
        (GFX9, "s_mov_b64 s[0:1], -17", "-17"),
        (GFX9, "v_cvt_f32_f64 v0, 100.0", "100.0"),
        (GFX1250, "v_pk_add_bf16 v0, v4, 3.0", "3.0"),
        (GFX1250, "v_add_nc_u64_e64 v[0:1], v[4:5], v[8:9] clamp", "clamp"),
        (GFX1250, "v_mov_b32_dpp v0, v4 row_shr:1 fi:1", "fi"),
        (GFX1250, "v_mov_b32_dpp v0, v4 dpp8:[7,6,5,4,3,2,1,0]", "dpp8"),
        (GFX1250, "v_fma_mix_f32_e64_dpp v0, v4, v8, v12 row_shr:1", "dpp"),
    ],
)
def test_what_is_not_modelled_is_refused(arch, code, named):
    assert assembles(arch, code)
    with pytest.raises(Unsupported, match=re.escape(named)):
        execute(arch, code)
