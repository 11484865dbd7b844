"""Integer and bitwise instructions, scalar and vector."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from moeverify.simulator.formulas import Formulas
from moeverify.simulator.waves import Array

FORMULAS = Formulas()
define = FORMULAS.define


def _wide(a: Array) -> Array:
    return a.astype(np.int64)


def _carry(total: Array) -> tuple[Array, Array]:
    return total, total >> 32 != 0


def _overflow(total: Array) -> tuple[Array, Array]:
    return total, total != total.astype(np.int32)


def _and_whether_nonzero(compute: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    return lambda *sources: (result := compute(*sources), result != 0)


def _amount(count: Array, shifted: Array) -> Array:
    return (count & (8 * shifted.itemsize - 1)).astype(shifted.dtype, copy=False)


def _left(a: Array, count: Array) -> Any:
    return a << _amount(count, a)


def _right(a: Array, count: Array) -> Any:
    return a >> _amount(count, a)


def _reversed(compute: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    return lambda a, b: compute(b, a)


def _low_ones(count: Array) -> Array:
    return ((1 << _wide(count)) - 1).astype(np.uint32)


def _extracted(a: Array, offset: Array, width: Array) -> Any:
    """A field of bits, extended by its sign if `a` is signed."""
    spare = 8 * a.itemsize - np.minimum(width, 8 * a.itemsize)
    return np.where(width == 0, a.dtype.type(0), _right(_left(_right(a, offset), spare), spare))


def _bits(a: Array) -> Array:
    """On a new last axis, lowest first."""
    return np.unpackbits(np.ascontiguousarray(a)[..., None].view(np.uint8), axis=-1, bitorder="little")


def _ones(a: Array) -> Any:
    return _bits(a).sum(axis=-1, dtype=np.uint32)


def _zeros_before_first_one(bits: Array) -> Array:
    return np.where(bits.any(axis=-1), bits.argmax(axis=-1), -1)


def _leading_zeros(a: Array) -> Array:
    return _zeros_before_first_one(_bits(a)[..., ::-1])


def _bits_reversed(a: Array) -> Array:
    return np.packbits(_bits(a)[..., ::-1], axis=-1, bitorder="little").view(np.uint32)[..., 0]


def _bytes_chosen(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte, and 8 to 11 the sign of an odd one. 12 is 0, and the rest are 255."""
    both = (high.astype(np.uint64) << 32) | low
    result = np.zeros((1, 1), np.uint32)
    for shift in range(0, 32, 8):
        selector = ((selectors >> shift) & 255).astype(np.uint64)
        byte = (both >> (8 * (selector & 7))).astype(np.uint32) & 255
        if selector.max() > 7:
            sign = (both >> (16 * (selector & 3) + 15)) & 1 == 1
            is_set = np.where(selector < 12, sign, selector > 12)
            byte = np.where(selector < 8, byte, is_set.astype(np.uint32) * 255)
        result = result | (byte << shift)
    return result


def _by_truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    result = np.zeros((1, 1), a.dtype)
    for row in range(8):
        if table >> row & 1:
            result = result | ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c))
    return result


def _product_24(is_signed: bool, a: Array, b: Array) -> Any:
    a, b = ((x.view(np.int32) << 8 >> 8) if is_signed else (x & 0xFFFFFF) for x in (a, b))
    return _wide(a) * b


def _product_plus_64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """With bit 64 of the exact sum."""
    product = a.astype(c.dtype) * b
    total = product + c
    carry = total.view(np.uint64) < c.view(np.uint64)
    return total, carry ^ (product < 0) ^ (c < 0)


def _saving_exec(combine: Callable[[Array, Array], Array], source: Array, before: Array) -> tuple[Array, ...]:
    after = combine(source, before)
    return before, after, after != 0


def _moves() -> None:
    define("s_mov_b32 v_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", "u32 = u32", lambda a: a)
    define("s_mov_b64 v_mov_b64", "u64 = u64", lambda a: a)
    define("v_mov_b16", "u16 = u16", lambda a: a)
    define("s_movk_i32 s_sext_i32_i16", "i32 = i16", lambda a: a)
    define("s_sext_i32_i8", "i32 = u32", lambda a: a.astype(np.int8))
    for size in (32, 64):
        define(f"s_cselect_b{size}", f"u{size} = u{size} u{size} scc", lambda a, b, scc: np.where(scc, a, b))
    for size in (16, 32):
        define(f"v_cndmask_b{size}", f"u{size} = u{size} u{size} mask", lambda a, b, flags: np.where(flags, b, a))
    define("s_pack_ll_b32_b16", "u32 = u16 u16", lambda a, b: a | (b.astype(np.uint32) << 16))
    define("s_pack_lh_b32_b16", "u32 = u32 u32", lambda a, b: (a & 0xFFFF) | (b & 0xFFFF0000))
    define("s_pack_hl_b32_b16", "u32 = u32 u32", lambda a, b: (a >> 16) | (b << 16))
    define("s_pack_hh_b32_b16", "u32 = u32 u32", lambda a, b: (a >> 16) | (b & 0xFFFF0000))
    define("v_perm_b32", "u32 = u32 u32 u32", _bytes_chosen)


def _logic() -> None:
    plain: dict[str, Callable[[Array, Array], Array]] = {
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }
    second_inverted = {
        **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
        **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
    }
    inverted = {"nand": lambda a, b: ~(a & b), "nor": lambda a, b: ~(a | b), "xnor": lambda a, b: ~(a ^ b)}
    for size, mask in ((32, "exec_lo"), (64, "exec")):
        word = f"u{size}"
        define(f"s_not_b{size}", f"{word} scc = {word}", _and_whether_nonzero(np.invert))
        for name, combine in (plain | second_inverted | inverted).items():
            define(f"s_{name}_b{size}", f"{word} scc = {word} {word}", _and_whether_nonzero(combine))
        for name, combine in plain.items():
            signature = f"{word} {word}@{mask} scc = {word} {word}@{mask}"
            define(f"s_{name}_saveexec_b{size}", signature, partial(_saving_exec, combine))
        opcode = "s_and_not1_saveexec_b32" if size == 32 else "s_andn2_saveexec_b64"
        define(opcode, signature, partial(_saving_exec, second_inverted["andn2"]))
    for size in (16, 32):
        word = f"u{size}"
        define(f"v_not_b{size}", f"{word} = {word}", np.invert)
        for name, combine in plain.items():
            define(f"v_{name}_b{size}", f"{word} = {word} {word}", combine)
        signature = f"{word} = {word} {word} {word}"
        define(f"v_bitop3_b{size}", signature, _by_truth_table, parameter="bitop3", keeps_other_half=True)
    define("v_xnor_b32", "u32 = u32 u32", inverted["xnor"])
    define("v_or3_b32", "u32 = u32 u32 u32", lambda a, b, c: a | b | c)
    define("v_xor3_b32", "u32 = u32 u32 u32", lambda a, b, c: a ^ b ^ c)
    define("v_and_or_b32", "u32 = u32 u32 u32", lambda a, b, c: (a & b) | c)
    define("v_bfi_b32", "u32 = u32 u32 u32", lambda mask, a, b: (mask & a) | (~mask & b))


def _shifts() -> None:
    for size in (16, 32, 64):
        for name, kind, shift in (("lshl", "b", _left), ("lshr", "b", _right), ("ashr", "i", _right)):
            word = f"{'i' if kind == 'i' else 'u'}{size}"
            define(f"v_{name}rev_{kind}{size}", f"{word} = u{min(size, 32)} {word}", _reversed(shift))
            if size > 16:
                define(f"s_{name}_{kind}{size}", f"{word} scc = {word} u32", _and_whether_nonzero(shift))
    for n in range(1, 5):
        define(f"s_lshl{n}_add_u32", "u32 scc = u32 u32", lambda a, b, n=n: _carry((_wide(a) << n) + b))
    define("v_lshl_add_u32", "u32 = u32 u32 u32", lambda a, n, c: _left(a, n) + c)
    define("v_lshl_or_b32", "u32 = u32 u32 u32", lambda a, n, c: _left(a, n) | c)
    define("v_add_lshl_u32", "u32 = u32 u32 u32", lambda a, b, n: _left(a + b, n))
    # It cannot shift by more than 4, and then does not shift at all.
    define("v_lshl_add_u64", "u64 = u64 u32 u64", lambda a, n, c: _left(a, (n & 7) * (n & 7 <= 4)) + c)
    define("v_alignbit_b32", "u32 = u32 u32 u32", lambda a, b, n: ((_wide(a) << 32) | b) >> (n & 31))
    define("v_alignbyte_b32", "u32 = u32 u32 u32", lambda a, b, n: ((_wide(a) << 32) | b) >> (8 * (n & 3)))


def _bit_fields() -> None:
    for word in ("u32", "i32"):
        define(f"v_bfe_{word}", f"{word} = {word} u32 u32", lambda a, offset, n: _extracted(a, offset, n & 31))
    for word in ("u32", "i32", "u64", "i64"):
        extract = _and_whether_nonzero(lambda a, field: _extracted(a, field, (field >> 16) & 127))
        define(f"s_bfe_{word}", f"{word} scc = {word} u32", extract)
    define("s_bfm_b32 v_bfm_b32", "u32 = u32 u32", lambda width, offset: _left(_low_ones(width & 31), offset))
    for size in (32, 64):
        define(f"s_bitcmp0_b{size}", f"scc = u{size} u32", lambda a, n: _right(a, n) & 1 == 0)
        define(f"s_bitcmp1_b{size}", f"scc = u{size} u32", lambda a, n: _right(a, n) & 1 == 1)
        define(f"s_bcnt1_i32_b{size}", f"u32 scc = u{size}", _and_whether_nonzero(_ones))
    define("s_bitset0_b32", "u32 = u32@old u32", lambda a, n: a & ~_left(np.ones_like(n), n))
    define("s_bitset1_b32", "u32 = u32@old u32", lambda a, n: a | _left(np.ones_like(n), n))
    define("s_brev_b32 v_bfrev_b32", "u32 = u32", _bits_reversed)
    define("v_bcnt_u32_b32", "u32 = u32 u32", lambda a, b: _ones(a) + b)
    define("s_flbit_i32_b32 s_clz_i32_u32 v_ffbh_u32 v_clz_i32_u32", "i32 = u32", _leading_zeros)
    define("s_flbit_i32_b64 s_clz_i32_u64", "i32 = u64", _leading_zeros)
    define("s_flbit_i32 s_cls_i32 v_ffbh_i32 v_cls_i32", "i32 = i32", lambda a: _leading_zeros(a ^ (a >> 31)))
    define(
        "s_ff1_i32_b32 s_ctz_i32_b32 v_ffbl_b32 v_ctz_i32_b32", "i32 = u32", lambda a: _zeros_before_first_one(_bits(a))
    )
    define("s_ff1_i32_b64 s_ctz_i32_b64", "i32 = u64", lambda a: _zeros_before_first_one(_bits(a)))
    # They count a mask's bits below the lane's own.
    define("v_mbcnt_lo_u32_b32", "u32 = u32 u32 lane", lambda a, b, lane: _ones(a & _low_ones(lane.clip(0, 32))) + b)
    define("v_mbcnt_hi_u32_b32", "u32 = u32 u32 lane", lambda a, b, lane: _ones(a & _low_ones(lane.clip(32) - 32)) + b)


def _sums() -> None:
    define("s_add_u32 s_add_co_u32", "u32 scc = u32 u32", lambda a, b: _carry(_wide(a) + b))
    define("s_sub_u32 s_sub_co_u32", "u32 scc = u32 u32", lambda a, b: _carry(_wide(a) - b))
    define("s_addc_u32 s_add_co_ci_u32", "u32 scc = u32 u32 scc", lambda a, b, c: _carry(_wide(a) + b + c))
    define("s_subb_u32 s_sub_co_ci_u32", "u32 scc = u32 u32 scc", lambda a, b, c: _carry(_wide(a) - b - c))
    define("s_add_i32 s_add_co_i32", "i32 scc = i32 i32", lambda a, b: _overflow(_wide(a) + b))
    define("s_sub_i32 s_sub_co_i32", "i32 scc = i32 i32", lambda a, b: _overflow(_wide(a) - b))
    define("s_addk_i32 s_addk_co_i32", "i32 scc = i32@old i16", lambda a, b: _overflow(_wide(a) + b))
    define("s_abs_i32", "i32 scc = i32", _and_whether_nonzero(np.abs))
    define("s_add_nc_u64 v_add_nc_u64", "u64 = u64 u64", np.add)
    define("s_sub_nc_u64 v_sub_nc_u64", "u64 = u64 u64", np.subtract)
    for word in ("u16", "i16", "u32", "i32"):
        traits = {"can_saturate": True, "keeps_other_half": word == "i16"}
        define(f"v_add_{word} v_add_nc_{word}", f"{word} = {word} {word}", np.add, **traits)
        define(f"v_sub_{word} v_sub_nc_{word}", f"{word} = {word} {word}", np.subtract, **traits)
    define("v_subrev_u16", "u16 = u16 u16", _reversed(np.subtract), can_saturate=True)
    define("v_subrev_u32 v_subrev_nc_u32", "u32 = u32 u32", _reversed(np.subtract), can_saturate=True)
    define("v_add_co_u32", "u32 mask = u32 u32", lambda a, b: (total := a + b, total < a))
    define("v_sub_co_u32", "u32 mask = u32 u32", lambda a, b: (a - b, a < b))
    define("v_subrev_co_u32", "u32 mask = u32 u32", lambda a, b: (b - a, b < a))
    with_carry = "u32 mask = u32 u32 mask"
    define("v_addc_co_u32 v_add_co_ci_u32", with_carry, lambda a, b, c: _carry(_wide(a) + b + c))
    define("v_subb_co_u32 v_sub_co_ci_u32", with_carry, lambda a, b, c: _carry(_wide(a) - b - c))
    define("v_subbrev_co_u32 v_subrev_co_ci_u32", with_carry, lambda a, b, c: _carry(_wide(b) - a - c))
    define("v_add3_u32", "u32 = u32 u32 u32", lambda a, b, c: a + b + c)
    define("v_xad_u32", "u32 = u32 u32 u32", lambda a, b, c: (a ^ b) + c)


def _products() -> None:
    define("s_mul_i32 v_mul_lo_u32", "u32 = u32 u32", np.multiply)
    define("s_mul_u64 v_mul_u64", "u64 = u64 u64", np.multiply)
    define("v_mul_lo_u16", "u16 = u16 u16", np.multiply)
    define("s_mulk_i32", "i32 = i32@old i16", np.multiply)
    define("v_mad_u32", "u32 = u32 u32 u32", lambda a, b, c: a * b + c)
    define("v_mad_legacy_u16", "u16 = u16 u16 u16", lambda a, b, c: a * b + c)
    for sign in "ui":
        half, word, pair = (f"{sign}{size}" for size in (16, 32, 64))
        product = partial(_product_24, sign == "i")
        define(f"s_mul_hi_{word} v_mul_hi_{word}", f"{word} = {word} {word}", lambda a, b: (_wide(a) * b) >> 32)
        define(f"v_mul_{word}_{sign}24", "u32 = u32 u32", product)
        define(f"v_mul_hi_{word}_{sign}24", "u32 = u32 u32", lambda a, b, product=product: product(a, b) >> 32)
        define(f"v_mad_{word}_{sign}24", "u32 = u32 u32 u32", lambda a, b, c, product=product: product(a, b) + c)
        define(f"v_mad_{half}", f"{half} = {half} {half} {half}", lambda a, b, c: a * b + c, keeps_other_half=True)
        define(f"v_mad_{word}_{half}", f"u32 = {half} {half} u32", lambda a, b, c: _wide(a) * b + c)
        sources = f"{word} {word} {pair}"
        define(f"v_mad_{pair}_{word} v_mad_co_{pair}_{word}", f"{pair} mask = {sources}", _product_plus_64)
        define(f"v_mad_nc_{pair}_{word}", f"{pair} = {sources}", lambda a, b, c: a.astype(c.dtype) * b + c)


def _extremes() -> None:
    low, high = np.minimum, np.maximum
    for word in ("u16", "i16", "u32", "i32", "u64", "i64"):
        define(f"v_min_{word}", f"{word} = {word} {word}", low)
        define(f"v_max_{word}", f"{word} = {word} {word}", high)
    for word in ("u16", "i16", "u32", "i32"):
        of_three = partial(define, signature=f"{word} = {word} {word} {word}", keeps_other_half=True)
        of_three(f"v_min3_{word}", compute=lambda a, b, c: low(low(a, b), c))
        of_three(f"v_max3_{word}", compute=lambda a, b, c: high(high(a, b), c))
        of_three(f"v_med3_{word}", compute=lambda a, b, c: high(low(a, b), low(high(a, b), c)))
    for word in ("u32", "i32"):
        define(f"s_min_{word}", f"{word} scc = {word} {word}", lambda a, b: (low(a, b), a < b))
        define(f"s_max_{word}", f"{word} scc = {word} {word}", lambda a, b: (high(a, b), a >= b))
        define(f"v_minmax_{word}", f"{word} = {word} {word} {word}", lambda a, b, c: high(low(a, b), c))
        define(f"v_maxmin_{word}", f"{word} = {word} {word} {word}", lambda a, b, c: low(high(a, b), c))


def _comparisons() -> None:
    tests = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
    for word in ("u16", "i16", "u32", "i32", "u64", "i64"):
        for name, test in {**tests, "ne": np.not_equal}.items():
            define(f"v_cmp_{name}_{word}", f"mask = {word} {word}", test)
            define(f"v_cmpx_{name}_{word}", f"mask@exec_lo = {word} {word}", test)
    for word in ("u32", "i32"):
        for name, test in {**tests, "lg": np.not_equal}.items():
            define(f"s_cmp_{name}_{word}", f"scc = {word} {word}", test)
            define(f"s_cmpk_{name}_{word}", f"scc = {word} {word[0]}16", test)
    define("s_cmp_eq_u64", "scc = u64 u64", np.equal)
    define("s_cmp_lg_u64", "scc = u64 u64", np.not_equal)


for family in (_moves, _logic, _shifts, _bit_fields, _sums, _products, _extremes, _comparisons):
    family()
