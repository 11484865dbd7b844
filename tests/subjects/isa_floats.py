"""What the float instructions compute, in the notation of `isa_integers`. Results are rounded when they are stored."""

import math
import operator
from fractions import Fraction
from functools import partial, reduce

from isa_integers import comparisons, model
from isa_trials import FLOATS, SIGNALLING, decoded, encoded


def fma(a, b, c):
    """Infinities, NaNs and the sign of a zero are as in Python's floats."""
    if not all(map(math.isfinite, (a, b))):
        return a * b + c
    if not math.isfinite(c):
        return c
    return Fraction(a) * Fraction(b) + Fraction(c) or (a * b + c)


def add(a, b):
    return fma(a, 1.0, b)


def multiply(a, b):
    return fma(a, b, -0.0)


def divide(a, b):
    if b == 0:
        return a * math.copysign(math.inf, b)
    return Fraction(a) / Fraction(b) if a and math.isfinite(a) and math.isfinite(b) else a / b


def in_f32(value):
    return decoded("f32", encoded("f32", value))


def extreme(pick, wins, *sources):
    """From left to right, with -0 below 0. A NaN is passed over, unless it is of the sort that wins."""

    def of_two(*pair):
        numbers = [a for a in pair if not math.isnan(a)]
        return (
            math.nan if any(map(wins, pair)) or not numbers else pick(numbers, key=lambda a: (a, math.copysign(1, a)))
        )

    return reduce(of_two, sources)


least, greatest = (partial(extreme, pick, lambda a: False) for pick in (min, max))
minimum, maximum = (partial(extreme, pick, math.isnan) for pick in (min, max))
# Kernels run in IEEE mode.
gfx9_min, gfx9_max = (partial(extreme, pick, lambda a: a is SIGNALLING) for pick in (min, max))


def median(lowest, *sources):
    """The first source that equals the greatest is dropped, and in that comparison -0 equals 0."""
    if any(map(math.isnan, sources)):
        return lowest(*sources)
    others = list(sources)
    others.remove(greatest(*sources))
    return greatest(*others)


def whole(rounding, a):
    return math.copysign(rounding(a), a) if math.isfinite(a) else a


def truncated(low, high, a):
    return 0 if math.isnan(a) else int(min(max(a, low), high))


def is_of_class(kind, bits, classes):
    e, f = FLOATS[kind]
    value = decoded(kind, bits)
    if math.isnan(value):
        return classes >> (value is not SIGNALLING) & 1
    # Zero, denormal, normal and infinite, which are numbered outwards from the middle.
    rank = (value != 0) + ((bits >> f) % 2**e > 0) + math.isinf(value)
    return classes >> (5 - rank if bits >> e + f else 6 + rank) & 1


def root(a):
    return math.sqrt(a) if a >= 0 else math.nan


def flushing(compute):
    def flushed(a):
        return math.copysign(0, a) if abs(a) < 2**-126 else a

    return lambda a: flushed(in_f32(compute(flushed(a))))


def fixed_up(quotient, denominator, numerator):
    if not all(a and math.isfinite(a) for a in (denominator, numerator)):
        return divide(numerator, denominator)
    exponents = [encoded("f32", abs(a)) >> 23 for a in (numerator, denominator)]
    return math.copysign(0 if exponents[0] - exponents[1] < -150 else quotient, numerator * denominator)


TRANSCENDENTALS = {
    "exp": lambda a: math.inf if a == math.inf else 2 ** min(a, 200),
    "log": lambda a: -math.inf if a == 0 else math.log2(a) if a > 0 else math.nan,
    "rcp": partial(divide, 1.0),
    "rcp_iflag": partial(divide, 1.0),
    "rsq": lambda a: divide(1.0, root(a)),
    "sqrt": root,
}
EXTREMES = {"min{}": gfx9_min, "min{}_num": least, "minimum{}": minimum}
EXTREMES |= {"max{}": gfx9_max, "max{}_num": greatest, "maximum{}": maximum}
ORDERS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ge", "gt")}
ORDERS |= {"lg": lambda a, b: a < b or a > b, "o": lambda a, b: a <= b or a > b}

for t in FLOATS:
    one, two, three = f"{t} = {t}", f"{t} = {t} {t}", f"{t} = {t} {t} {t}"
    model(f"v_add_{t} s_add_{t}", two, add)
    model(f"v_sub_{t} s_sub_{t}", two, lambda a, b: add(a, -b))
    model(f"v_subrev_{t}", two, lambda a, b: add(b, -a))
    model(f"v_mul_{t} s_mul_{t}", two, multiply)
    model(f"v_fma_{t}", three, fma)
    model(f"v_fmac_{t} s_fmac_{t}", f"{two} {t}@old", fma)
    model(f"v_fmaak_{t} s_fmaak_{t}", f"{two} {t}@k", fma)
    model(f"v_fmamk_{t} s_fmamk_{t}", f"{one} {t}@k {t}", fma)
    for name, pick in EXTREMES.items():
        model(f"v_{name.format('')}_{t} s_{name.format('')}_{t}", two, pick)
        model(f"v_{name.format(3)}_{t}", three, pick)
    model(f"v_med3_{t}", three, partial(median, gfx9_min))
    model(f"v_med3_num_{t}", three, partial(median, least))
    model(f"v_minmax_num_{t}", three, lambda a, b, c: greatest(least(a, b), c))
    model(f"v_maxmin_num_{t}", three, lambda a, b, c: least(greatest(a, b), c))
    model(f"v_minimummaximum_{t}", three, lambda a, b, c: maximum(minimum(a, b), c))
    model(f"v_maximumminimum_{t}", three, lambda a, b, c: minimum(maximum(a, b), c))
    for name, rounding in (("ceil", math.ceil), ("floor", math.floor), ("trunc", math.trunc), ("rndne", round)):
        model(f"v_{name}_{t} s_{name}_{t}", one, partial(whole, rounding))
    for name, exact in TRANSCENDENTALS.items():
        model(f"v_{name}_{t} v_s_{name}_{t}", one, flushing(exact) if t == "f32" else exact)
    for name, order in ORDERS.items():
        comparisons(name, t, order)
        comparisons("u" if name == "o" else f"n{name}", t, lambda a, b, order=order: not order(a, b))
    model(f"v_cmp_class_{t}", f"flag = u{t[-2:]} u{t[-2:]}", partial(is_of_class, t))
    for source in (*FLOATS, "i16", "u16", "i32", "u32"):
        model(f"v_cvt_{t}_{source} s_cvt_{t}_{source}", f"{t} = {source}", lambda a: a)
    for n in (16, 32):
        model(f"v_cvt_u{n}_{t} s_cvt_u{n}_{t}", f"u{n} = {t}", partial(truncated, 0, 2**n - 1))
        model(f"v_cvt_i{n}_{t} s_cvt_i{n}_{t}", f"i{n} = {t}", partial(truncated, -(2 ** (n - 1)), 2 ** (n - 1) - 1))


def toward_zero(a):
    return decoded("f16", encoded("f16", a, saturating=True, rounding=math.floor))


def mixed(a, b, c):
    """Rounded twice, if the result is narrower."""
    return in_f32(fma(a, b, c))


for t in ("f16", "bf16"):
    model(f"v_cvt_pk_{t}_f32", f"{t}@l {t}@h = f32 f32", lambda a, b: (a, b))
    model(f"v_fma_mixlo_{t}", f"{t}@l = f32 f32 f32", mixed)
    model(f"v_fma_mixhi_{t}", f"{t}@h = f32 f32 f32", mixed)
model("v_fma_mix_f32 v_fma_mix_f32_bf16", "f32 = f32 f32 f32", mixed)
TRUNCATING = "v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32 s_cvt_pk_rtz_f16_f32"
model(TRUNCATING, "f16@l f16@h = f32 f32", lambda a, b: (toward_zero(a), toward_zero(b)))
model("v_pack_b32_f16", "f16@l f16@h = f16 f16", lambda a, b: (a, b))
model("s_cvt_hi_f32_f16", "f32 = u32", lambda a: decoded("f16", a >> 16))
for n in range(4):
    model(f"v_cvt_f32_ubyte{n}", "f32 = u32", lambda a, n=n: a.to_bytes(4, "little")[n])
# Unlike the other transcendentals, it gives a tiny source back, a denormal too.
model("v_tanh_f32", "f32 = f32", math.tanh)
model("v_fract_f32", "f32 = f32", lambda a: min(add(a, -whole(math.floor, a)), 1 - 2**-24))
model("v_frexp_mant_f32", "f32 = f32", lambda a: math.frexp(a)[0])
model("v_frexp_exp_i32_f32", "i32 = f32", lambda a: math.frexp(a)[1])
# Further than this, every fp32 number overflows or vanishes.
model("v_ldexp_f32", "f32 = f32 i32", lambda a, n: math.ldexp(a, min(max(n, -400), 400)))
model(
    "v_ldexp_f64",
    "f64 = f64 i32",
    lambda a, n: Fraction(a) * Fraction(2) ** min(max(n, -2200), 2200) if a and math.isfinite(a) else a,
)
model("v_div_fixup_f32", "f32 = f32 f32 f32", fixed_up)
