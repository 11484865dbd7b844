"""Floating-point instructions, with denormals, rounding to nearest even. Which NaN results is not modelled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from moeverify.simulator.formulas import Formulas
from moeverify.simulator.operands import TYPES
from moeverify.simulator.waves import Array

FORMULAS = Formulas()
define = FORMULAS.define
# Their own results are not modelled, so they mean something only in the compiler's sequence for a division.
DIVISION_STEPS = ("v_div_scale_f32", "v_div_fmas_f32", "v_div_fixup_f32")

_Binary = Callable[[Array, Array], Array]


def fused(a: Array, b: Array, c: Array) -> Array:
    """a * b + c, so that narrowing it to fp32 or fp16 is the only rounding."""
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    part = total - product
    return _to_odd(total, (product - (total - part)) + (addend - part))


def _to_odd(rounded: Array, error: Array) -> Array:
    """The neighbour of the exact value whose last bit is 1. A later rounding then cannot mistake it for a tie."""
    is_inexact = np.abs(error) > 0
    if not is_inexact.any():
        return rounded
    bits = rounded.view(f"i{rounded.itemsize}")
    towards_zero = bits - (np.signbit(error) != np.signbit(rounded))
    return np.where(is_inexact & np.isfinite(rounded), towards_zero | 1, bits).view(rounded.dtype)


def narrowed(values: Array, kind: str) -> Array:
    """With one rounding. ml_dtypes takes a float64 through fp32."""
    if kind == "bf16" and values.dtype == np.float64:
        single = values.astype(np.float32)
        values = _to_odd(single, values - single)
    return values.astype(TYPES[kind])


def packed(low: Array, high: Array) -> Array:
    words: Array = low.view(np.uint16) | (high.view(np.uint16).astype(np.uint32) << 16)
    return words


def _larger_number(a: Array, b: Array) -> Array:
    """A NaN loses, and 0 is larger than -0."""
    return np.where((a > b) | np.isnan(b) | ((a == b) & np.signbit(b)), a, b)


def _larger_unless_signalling(a: Array, b: Array) -> Array:
    larger = _larger_number(a, b)
    if not (np.isnan(a).any() or np.isnan(b).any()):
        return larger
    return np.where(_is_signalling(a) | _is_signalling(b), a + b, larger)


def _larger_or_nan(a: Array, b: Array) -> Array:
    return np.where(np.isnan(a) | np.isnan(b), a + b, _larger_number(a, b))


def _is_signalling(a: Array) -> Any:
    return np.isnan(a) & ((a.view(f"u{a.itemsize}") >> (np.finfo(a.dtype).nmant - 1)) & 1 == 0)


def _smaller(larger: _Binary) -> _Binary:
    return lambda a, b: -larger(-a, -b)


def _nested(inner: _Binary, outer: _Binary) -> Callable[[Array, Array, Array], Array]:
    return lambda a, b, c: outer(inner(a, b), c)


def _median(larger: _Binary, a: Array, b: Array, c: Array) -> Array:
    """The larger of the two that are left without the first to equal the largest. That decides between 0 and -0."""
    smaller, largest = _smaller(larger), np.maximum(np.maximum(a, b), c)
    middle = larger(np.where(a == largest, b, a), np.where((a == largest) | (b == largest), c, b))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), smaller(smaller(a, b), c), middle)


def _is_of_class(a: Array, classes: Array) -> Any:
    """The bits are: signalling and quiet NaN, then -Inf, -normal, -denormal and -0, then the positive in reverse."""
    size = np.select([a == 0, np.abs(a) < np.finfo(a.dtype).tiny, np.isfinite(a)], [0, 1, 2], 3)
    bit = np.select([_is_signalling(a), np.isnan(a), np.signbit(a)], [0, 1, 5 - size], 6 + size)
    return (classes >> bit) & 1 == 1


def _flushed(a: Array) -> Array:
    return np.where(np.abs(a) < np.finfo(np.float32).tiny, np.copysign(0, a), a)


def _transcendental(function: Callable[[Array], Array], a: Array) -> Array:
    """Correctly rounded, where the chip is within one unit in the last place. In fp32 it has no denormals."""
    exact = a.astype(np.float64)
    return _flushed(function(_flushed(exact))) if a.dtype == np.float32 else function(exact)


def _power_of_two(a: Array) -> Any:
    """It stays finite in float64 if `a` is, so that an overflow can be told from a true Inf."""
    return np.exp2(np.where(np.isfinite(a), np.minimum(a, 256), a))


def _to_integer(kind: str, a: Array) -> Any:
    limits = np.iinfo(TYPES[kind])
    return np.clip(np.nan_to_num(np.trunc(a.astype(np.float64))), limits.min, limits.max)


def _fp16_towards_zero(a: Array) -> Array:
    nearest = a.astype(np.float16)
    return np.where(np.abs(nearest.astype(np.float32)) > np.abs(a), np.nextafter(nearest, np.float16(0)), nearest)


def _fraction(a: Array) -> Any:
    return np.minimum(a - np.floor(a), np.nextafter(np.float32(1), np.float32(0)))


def _arithmetic() -> None:
    for kind in ("f16", "f32"):
        one, two, three = (f"{kind} = {' '.join([kind] * count)}" for count in (1, 2, 3))
        for name, compute in (("add", np.add), ("sub", np.subtract), ("mul", np.multiply)):
            define(f"v_{name}_{kind} s_{name}_{kind}", two, compute)
        define(f"v_subrev_{kind}", two, lambda a, b: b - a)
        define(f"v_fma_{kind}", three, fused, keeps_other_half=True)
        define(f"v_fmaak_{kind} v_fmamk_{kind}", three, fused)
        define(f"v_fmac_{kind} s_fmac_{kind}", f"{two} {kind}@old", fused)
        for name, rounding in (("trunc", np.trunc), ("floor", np.floor), ("ceil", np.ceil), ("rndne", np.rint)):
            define(f"v_{name}_{kind} s_{name}_{kind}", one, rounding)
    define("s_fmaak_f32 s_fmamk_f32", "f32 = f32 f32 f32", fused)
    define("v_add_f64", "f64 = f64 f64", np.add)
    define("v_mul_f64", "f64 = f64 f64", np.multiply)
    define("v_fract_f32", "f32 = f32", _fraction)
    define("v_ldexp_f32", "f32 = f32 i32", np.ldexp)
    define("v_ldexp_f64", "f64 = f64 i32", np.ldexp)
    define("v_frexp_mant_f32", "f32 = f32", lambda a: np.frexp(a)[0])
    define("v_frexp_exp_i32_f32", "i32 = f32", lambda a: np.where(np.isfinite(a), np.frexp(a)[1], 0))
    # The last step of the sequence has both operands, so it divides. The result is correctly rounded either way.
    define("v_div_scale_f32", "f32 mask = f32 f32 f32", lambda a, _, __: (a, np.zeros((1, 1), np.bool_)))
    define("v_div_fmas_f32", "f32 = f32 f32 f32", lambda _, __, c: c)
    define("v_div_fixup_f32", "f32 = f32 f32 f32", lambda _, divisor, dividend: dividend / divisor)


def _functions() -> None:
    functions: dict[str, Callable[[Array], Array]] = {"rcp": np.reciprocal, "rsq": lambda a: 1 / np.sqrt(a)}
    functions |= {"sqrt": np.sqrt, "exp": _power_of_two, "log": np.log2}
    for name, function in functions.items():
        define(f"v_{name}_f32 v_s_{name}_f32", "f32 = f32", partial(_transcendental, function))
        define(f"v_{name}_f16", "f16 = f16", partial(_transcendental, function))
    define("v_rcp_iflag_f32", "f32 = f32", partial(_transcendental, np.reciprocal))
    define("v_tanh_f32", "f32 = f32", lambda a: np.tanh(a.astype(np.float64)))


def _extremes() -> None:
    for kind in ("f16", "f32"):
        two, three = f"{kind} = {kind} {kind}", f"{kind} = {kind} {kind} {kind}"
        # gfx9's forms, gfx1250's, and IEEE 754's of 2019.
        families = (("max{}", "min{}", _larger_unless_signalling), ("max{}_num", "min{}_num", _larger_number))
        for most, least, larger in (*families, ("maximum{}", "minimum{}", _larger_or_nan)):
            for name, pick in ((most, larger), (least, _smaller(larger))):
                define(f"v_{name.format('')}_{kind}", two, pick)
                define(f"v_{name.format(3)}_{kind}", three, _nested(pick, pick), keeps_other_half=True)
        define(f"v_med3_{kind}", three, partial(_median, _larger_unless_signalling), keeps_other_half=True)
        define(f"v_med3_num_{kind}", three, partial(_median, _larger_number))
        for most, least, suffix, larger in (
            ("max", "min", "_num", _larger_number),
            ("maximum", "minimum", "", _larger_or_nan),
        ):
            smaller = _smaller(larger)
            define(f"s_{most}{suffix}_{kind}", two, larger)
            define(f"s_{least}{suffix}_{kind}", two, smaller)
            define(f"v_{least}{most}{suffix}_{kind}", three, _nested(smaller, larger))
            define(f"v_{most}{least}{suffix}_{kind}", three, _nested(larger, smaller))


def _comparisons() -> None:
    tests: dict[str, _Binary] = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
    tests |= {"eq": np.equal, "lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a <= b) | (a > b)}
    for name, test in list(tests.items()):
        tests["u" if name == "o" else f"n{name}"] = partial(lambda test, a, b: ~test(a, b), test)
    for kind in ("f16", "f32"):
        define(f"v_cmp_class_{kind}", f"mask = {kind} u{kind[1:]}", _is_of_class)
        for name, test in tests.items():
            define(f"v_cmp_{name}_{kind}", f"mask = {kind} {kind}", test)
            define(f"v_cmpx_{name}_{kind}", f"mask@exec_lo = {kind} {kind}", test)
            define(f"s_cmp_{name}_{kind}", f"scc = {kind} {kind}", test)


def _conversions() -> None:
    for integer in ("u32", "i32"):
        define(f"v_cvt_f32_{integer} s_cvt_f32_{integer}", f"f32 = {integer}", lambda a: a)
        define(f"v_cvt_{integer}_f32 s_cvt_{integer}_f32", f"{integer} = f32", partial(_to_integer, integer))
        define(f"v_cvt_f64_{integer}", f"f64 = {integer}", lambda a: a)
        define(f"v_cvt_{integer}_f64", f"{integer} = f64", partial(_to_integer, integer))
    for integer in ("u16", "i16"):
        define(f"v_cvt_f16_{integer}", f"f16 = {integer}", lambda a: a)
        define(f"v_cvt_{integer}_f16", f"{integer} = f16", partial(_to_integer, integer))
    for byte in range(4):
        define(f"v_cvt_f32_ubyte{byte}", "f32 = u32", lambda a, byte=byte: (a >> (8 * byte)) & 255)
    define("v_cvt_f16_f32 s_cvt_f16_f32", "f16 = f32", lambda a: a)
    define("v_cvt_f32_f16 s_cvt_f32_f16", "f32 = f16", lambda a: a)
    define("s_cvt_hi_f32_f16", "f32 = u32", lambda a: (a >> 16).astype(np.uint16).view(np.float16))
    define("v_cvt_f32_bf16", "f32 = bf16", lambda a: a)
    define("v_cvt_f32_f64", "f32 = f64", lambda a: a)
    define("v_cvt_f64_f32", "f64 = f32", lambda a: a)
    define("v_pack_b32_f16", "u32 = f16 f16", packed)
    towards_zero = "v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32 s_cvt_pk_rtz_f16_f32"
    define(towards_zero, "u32 = f32 f32", lambda a, b: packed(_fp16_towards_zero(a), _fp16_towards_zero(b)))


for family in (_arithmetic, _functions, _extremes, _comparisons, _conversions):
    family()
