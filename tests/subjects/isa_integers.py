"""What the integer instructions compute, worked out from AMD's ISA manuals and not from the simulator.

A signature lists the types of the results and then of the sources. A place after `@` is not a register that the line
names: `old` is the destination, and `k` a number in the instruction. Results are exact, and wrap when they are stored.
"""

import operator
from functools import partial

MODELS = {}
# The truth table that the bitop instructions are given. Swapping any two sources would change it.
TRUTH_TABLE = 0xD2


def model(opcodes, signature, compute):
    MODELS.update(dict.fromkeys(opcodes.split(), (signature.replace("scc", "flag@scc"), compute)))


def signed(value, bits):
    value %= 2**bits
    return value - 2**bits if 2 * value >= 2**bits else value


def noting_nonzero(compute, bits):
    return lambda *sources: (compute(*sources), compute(*sources) % 2**bits != 0)


def noting_overflow(compute, low=0):
    """A carry or a borrow is a result that does not fit."""
    return lambda *sources: (compute(*sources), not low <= compute(*sources) < low + 2**32)


def field(value, start, size, is_signed):
    bits = (value >> start) % 2**size
    return signed(bits, size) if is_signed else bits


def digits(value, bits):
    return format(value % 2**bits, f"0{bits}b")


def permuted(high, low, selectors):
    pool = list((high << 32 | low).to_bytes(8, "little"))
    pool += [255 * (pool[n] >= 128) for n in (1, 3, 5, 7)] + [0]
    return int.from_bytes(bytes(pool[n] if n < 13 else 255 for n in selectors.to_bytes(4, "little")), "little")


def looked_up(a, b, c=0, table=TRUTH_TABLE):
    return sum((table >> 4 * (a >> n & 1) + 2 * (b >> n & 1) + (c >> n & 1) & 1) << n for n in range(32))


def multiply_add(a, b, c):
    return a * b + c


LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn2": lambda a, b: a & ~b,
    "and_not1": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "or_not1": lambda a, b: a | ~b,
}
ORDERS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")} | {"lg": operator.ne}


def _of_width(n):
    """This and the next define more opcodes than exist. Only the simulator's are looked up."""
    u, i = f"u{n}", f"i{n}"
    model(f"s_mov_b{n} v_mov_b{n}", f"{u} = {u}", lambda a: a)
    model(f"s_cselect_b{n}", f"{u} = {u} {u} scc", lambda a, b, flag: a if flag else b)
    model(f"v_cndmask_b{n}", f"{u} = {u} {u} flag", lambda a, b, flag: b if flag else a)
    model(f"s_not_b{n}", f"{u} scc = {u}", noting_nonzero(operator.invert, n))
    model(f"v_not_b{n}", f"{u} = {u}", operator.invert)
    for name, logic in LOGIC.items():
        model(f"v_{name}_b{n}", f"{u} = {u} {u}", logic)
        model(f"s_{name}_b{n}", f"{u} scc = {u} {u}", noting_nonzero(logic, n))
        saving = partial(lambda logic, a, mask: (mask, *logic(a, mask)), noting_nonzero(logic, n))
        model(f"s_{name}_saveexec_b{n}", f"{u} {u}@exec scc = {u} {u}@exec", saving)
    model(f"v_bitop3_b{n}", f"{u} = {u} {u} {u}", looked_up)

    count = f"u{min(n, 32)}"
    model(f"s_lshl_b{n}", f"{u} scc = {u} u32", noting_nonzero(lambda a, by: a << by % n, n))
    model(f"s_lshr_b{n}", f"{u} scc = {u} u32", noting_nonzero(lambda a, by: a >> by % n, n))
    model(f"s_ashr_i{n}", f"{i} scc = {i} u32", noting_nonzero(lambda a, by: a >> by % n, n))
    model(f"v_lshlrev_b{n}", f"{u} = {count} {u}", lambda by, a: a << by % n)
    model(f"v_lshrrev_b{n}", f"{u} = {count} {u}", lambda by, a: a >> by % n)
    model(f"v_ashrrev_i{n}", f"{i} = {count} {i}", lambda by, a: a >> by % n)

    model(f"s_bcnt1_i32_b{n}", f"u32 scc = {u}", noting_nonzero(int.bit_count, 32))
    model(f"s_bitcmp0_b{n}", f"scc = {u} u32", lambda a, at: a >> at % n & 1 == 0)
    model(f"s_bitcmp1_b{n}", f"scc = {u} u32", lambda a, at: a >> at % n & 1 == 1)
    leading = f"s_flbit_i32_b{n} s_clz_i32_u{n} v_ffbh_u{n} v_clz_i32_u{n}"
    model(leading, f"i32 = {u}", lambda a: digits(a, n).find("1"))
    trailing = f"s_ff1_i32_b{n} s_ctz_i32_b{n} v_ffbl_b{n} v_ctz_i32_b{n}"
    model(trailing, f"i32 = {u}", lambda a: digits(a, n)[::-1].find("1"))


def _of_type(sign, n):
    t, is_signed = f"{sign}{n}", sign == "i"
    two, three = f"{t} = {t} {t}", f"{t} = {t} {t} {t}"
    model(f"v_add_{t} v_add_nc_{t} s_add_nc_{t}", two, operator.add)
    model(f"v_sub_{t} v_sub_nc_{t} s_sub_nc_{t}", two, operator.sub)
    model(f"v_subrev_{t} v_subrev_nc_{t}", two, lambda a, b: b - a)
    model(f"v_mul_lo_{t} v_mul_{t} s_mul_{t}", two, operator.mul)
    model(f"v_mul_hi_{t} s_mul_hi_{t}", two, lambda a, b: a * b >> n)
    model(f"v_mad_{t} v_mad_legacy_{t}", three, multiply_add)
    for name, pick in (("min", min), ("max", max)):
        model(f"v_{name}_{t}", two, pick)
        model(f"v_{name}3_{t}", three, pick)
    model(f"v_med3_{t}", three, lambda *sources: sorted(sources)[1])
    model(f"v_minmax_{t}", three, lambda a, b, c: max(min(a, b), c))
    model(f"v_maxmin_{t}", three, lambda a, b, c: min(max(a, b), c))
    model(f"s_min_{t}", f"{t} scc = {t} {t}", lambda a, b: (min(a, b), a < b))
    model(f"s_max_{t}", f"{t} scc = {t} {t}", lambda a, b: (max(a, b), a >= b))
    for name, order in ORDERS.items():
        comparisons(name, t, order)
        model(f"s_cmpk_{name}_{t}", f"scc = {t} {sign}16@k", order)
    scalar_field = noting_nonzero(lambda a, b: field(a, b % n, (b >> 16) % 128, is_signed), n)
    model(f"s_bfe_{t}", f"{t} scc = {t} u32", scalar_field)
    model(f"v_bfe_{t}", three, lambda a, start, size: field(a, start % n, size % n, is_signed))
    if n != 32:
        return

    def product24(a, b):
        return field(a, 0, 24, is_signed) * field(b, 0, 24, is_signed)

    def with_bit_64(a, b, c):
        return a * b + c, a * b + c >> 64 & 1

    model(f"v_mul_{t}_{sign}24", two, product24)
    model(f"v_mul_hi_{t}_{sign}24", two, lambda a, b: product24(a, b) >> 32)
    model(f"v_mad_{t}_{sign}24", three, lambda a, b, c: product24(a, b) + c)
    model(f"v_mad_{t}_{sign}16", f"{t} = {sign}16 {sign}16 {t}", multiply_add)
    model(f"v_mad_nc_{sign}64_{t}", f"{sign}64 = {t} {t} {sign}64", multiply_add)
    model(f"v_mad_{sign}64_{t} v_mad_co_{sign}64_{t}", f"{sign}64 flag = {t} {t} {sign}64", with_bit_64)
    low = -(2**31) if is_signed else 0
    model(f"s_add_{t} s_add_co_{t}", f"{t} scc = {t} {t}", noting_overflow(operator.add, low))
    model(f"s_sub_{t} s_sub_co_{t}", f"{t} scc = {t} {t}", noting_overflow(operator.sub, low))


def comparisons(name, t, holds):
    model(f"s_cmp_{name}_{t}", f"scc = {t} {t}", holds)
    model(f"v_cmp_{name}_{t}", f"flag = {t} {t}", holds)
    model(f"v_cmpx_{name}_{t}", f"flag@exec = {t} {t}", holds)


for bits in (16, 32, 64):
    _of_width(bits)
    _of_type("u", bits)
    _of_type("i", bits)

ONE, TWO, THREE = "u32 = u32", "u32 = u32 u32", "u32 = u32 u32 u32"
for name, alias, exact in (
    ("add", "addc", lambda a, b, carry=0: a + b + carry),
    ("sub", "subb", lambda a, b, borrow=0: a - b - borrow),
    ("subrev", "subbrev", lambda a, b, borrow=0: b - a - borrow),
):
    model(f"v_{name}_co_u32", "u32 flag = u32 u32", noting_overflow(exact))
    model(f"v_{name}_co_ci_u32 v_{alias}_co_u32", "u32 flag = u32 u32 flag", noting_overflow(exact))
    model(f"s_{name}_co_ci_u32 s_{alias}_u32", "u32 scc = u32 u32 scc", noting_overflow(exact))
for by in (1, 2, 3, 4):
    model(f"s_lshl{by}_add_u32", "u32 scc = u32 u32", noting_overflow(lambda a, b, by=by: (a << by) + b))
model("s_pack_ll_b32_b16", TWO, lambda a, b: a % 2**16 | b << 16)
model("s_pack_lh_b32_b16", TWO, lambda a, b: a % 2**16 | b >> 16 << 16)
model("s_pack_hl_b32_b16", TWO, lambda a, b: a >> 16 | b << 16)
model("s_pack_hh_b32_b16", TWO, lambda a, b: a >> 16 | b >> 16 << 16)
model("s_movk_i32", "i32 = i16@k", lambda k: k)
model("s_addk_i32 s_addk_co_i32", "i32 scc = i32@old i16@k", noting_overflow(operator.add, -(2**31)))
model("s_mulk_i32", "i32 = i32@old i16@k", operator.mul)
model("s_abs_i32", "i32 scc = i32", noting_nonzero(abs, 32))
model("s_sext_i32_i8", ONE, lambda a: signed(a, 8))
model("s_sext_i32_i16", ONE, lambda a: signed(a, 16))
model("s_bitset0_b32", "u32 = u32 u32@old", lambda at, old: old & ~(1 << at % 32))
model("s_bitset1_b32", "u32 = u32 u32@old", lambda at, old: old | 1 << at % 32)
model("s_bfm_b32 v_bfm_b32", TWO, lambda size, start: 2 ** (size % 32) - 1 << start % 32)
model("s_brev_b32 v_bfrev_b32", ONE, lambda a: int(digits(a, 32)[::-1], 2))
model("s_flbit_i32 s_cls_i32 v_ffbh_i32 v_cls_i32", "i32 = i32", lambda a: digits(a, 32).find("0" if a < 0 else "1"))
model("v_accvgpr_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32", ONE, lambda a: a)
model("v_add3_u32", THREE, lambda a, b, c: a + b + c)
model("v_xad_u32", THREE, lambda a, b, c: (a ^ b) + c)
model("v_add_lshl_u32", THREE, lambda a, b, by: a + b << by % 32)
model("v_lshl_add_u32", THREE, lambda a, by, c: (a << by % 32) + c)
model("v_lshl_add_u64", "u64 = u64 u32 u64", lambda a, by, c: (a << by % 8 if by % 8 <= 4 else a) + c)
model("v_lshl_or_b32", THREE, lambda a, by, c: a << by % 32 | c)
model("v_and_or_b32", THREE, lambda a, b, c: a & b | c)
model("v_or3_b32", THREE, lambda a, b, c: a | b | c)
model("v_xor3_b32", THREE, lambda a, b, c: a ^ b ^ c)
model("v_bfi_b32", THREE, lambda mask, a, b: a & mask | b & ~mask)
model("v_alignbit_b32", THREE, lambda high, low, by: (high << 32 | low) >> by % 32)
model("v_alignbyte_b32", THREE, lambda high, low, by: (high << 32 | low) >> by % 4 * 8)
model("v_perm_b32", THREE, permuted)
model("v_bitop2_b32", TWO, looked_up)
model("v_bcnt_u32_b32", TWO, lambda a, b: a.bit_count() + b)
model("v_mbcnt_lo_u32_b32", f"{TWO} u32@lane", lambda a, b, lane: (a % 2**lane).bit_count() + b)
model("v_mbcnt_hi_u32_b32", f"{TWO} u32@lane", lambda a, b, lane: ((a << 32) % 2**lane).bit_count() + b)
