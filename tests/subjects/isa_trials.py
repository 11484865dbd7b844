"""Comparing a line of assembly in the simulator with a Python function of one lane's values.

A layout such as `v0.h:f16 vcc:flag = v4.b1:u8 s8:i64` says where the function's results go and where its arguments come
from. A 64-bit type takes a pair of registers, and a `flag` is the lane's bit of a mask. A narrow result in a whole
register clears the rest. Whatever is not a result must stay as it was.
"""

import itertools
import math
import random
import re
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from snippets import execute
from triton._C.libtriton import amd, llvm
from triton_release import RELEASE

from moeverify.simulator.assembly import EXEC, VCC

LANES = {"gfx942": 64, "gfx950": 64, "gfx1250": 32}
# The widths of the exponent and the fraction.
FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}
PARTS = {"l": (0, 16), "h": (16, 16)} | {f"b{n}": (8 * n, 8) for n in range(4)}
# Told from a quiet NaN by its identity.
SIGNALLING = float("nan")
REGISTERS = [*(f"{bank}{n}" for bank in "vs" for n in range(16)), "a0", "a4", f"s{VCC}", f"s{VCC + 1}"]


@cache
def assembles(arch, code):
    llvm.init_targets()
    return bool(amd.assemble_amdgcn(code, arch, ""))


def require(arch, code):
    names_a_half = re.search(r"\bv\d+\.[lh]\b|op_sel", code)
    if arch == "gfx1250" and RELEASE < (3, 8) and names_a_half and not assembles(arch, code):
        pytest.skip("Triton's assembler takes the halves of registers from 3.8 on")
    assert assembles(arch, code), f"{arch} has no `{code}`"


@cache
def width(kind):
    return 1 if kind == "flag" else int(kind.lstrip("uibf"))


@cache
def decoded(kind, bits):
    if kind not in FLOATS:
        return bits - (1 << width(kind)) if kind[0] == "i" and bits >> width(kind) - 1 else bits
    e, f = FLOATS[kind]
    exponent, fraction = (bits >> f) % 2**e, bits % 2**f
    if exponent == 2**e - 1 and fraction:
        return math.nan if fraction >> f - 1 else SIGNALLING
    if exponent == 2**e - 1:
        size = math.inf
    else:
        size = math.ldexp(fraction + (2**f if exponent else 0), max(exponent, 1) - (2 ** (e - 1) - 1) - f)
    return -size if bits >> e + f else size


def encoded(kind, value, saturating=False, rounding=round):
    """An integer wraps. A float or a fraction is rounded once."""
    if kind not in FLOATS:
        return int(value) % (1 << width(kind))
    e, f = FLOATS[kind]
    infinity, least = 2**e - 1 << f, 2 - 2 ** (e - 1)
    if value != value:
        return infinity | 1 << f - 1
    sign = (value < 0 or (value == 0 and math.copysign(1, value) < 0)) << e + f
    if abs(value) in (0, math.inf):
        return sign | (infinity if value else 0)
    size = Fraction(abs(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent = max(exponent - (size < _power(exponent)), least)
    return sign | min((exponent - least << f) + rounding(size * _power(f - exponent)), infinity - saturating)


@cache
def _power(exponent):
    return Fraction(2) ** exponent


@cache
def _edges(kind):
    top = 1 << width(kind) - 1
    if kind not in FLOATS:
        shifts, fields = [4, 5, 15, 16, 31, 32, 33, 63, 64], [0x7FFFFF, 0x800000, 0x80004, 0x20001F, 0x0B0A0908]
        return sorted({n % (2 * top) for n in [0, 1, -1, -2, top - 1, top, top + 1, 2**32 - 1, *shifts, *fields]})
    e, f = FLOATS[kind]
    infinity, one = 2**e - 1 << f, 2 ** (e - 1) - 1 << f
    # 0, the ends of the denormals and of the normals, Inf, both kinds of NaN, and the neighbours of 1.
    sizes = [0, 1, 2**f - 1, 2**f, infinity - 1, infinity, infinity + 1, top - 1, one - 1, one, one + 1]
    return [sign | size for sign in (0, top) for size in sizes]


def _drawn(kind, rng):
    """Few significant bits make ties, exact results and cancellation likely."""
    bits, choice = rng.getrandbits(width(kind)), rng.random()
    if choice < 0.15:
        return rng.choice(_edges(kind))
    if choice < 0.4:
        return bits
    if kind not in FLOATS:
        shift = rng.randrange(width(kind))
        return encoded(kind, rng.choice([bits >> shift, ~(bits >> shift), bits << shift, rng.randint(-160, 160)]))
    if choice < 0.5:
        return encoded(kind, rng.choice([0.5, 1.5, -2.5, 65519, -65520, 2**-25, 2**15, 2**31, -(2**31), 2**32, -126.5]))
    digits = rng.randint(1, FLOATS[kind][1] + 1)
    return encoded(kind, rng.choice([-1, 1]) * (rng.getrandbits(digits) | 1) * _power(rng.randint(-6, 9) - digits))


@cache
def _cases(kinds, count):
    """As [source, case]. Edges take up to 5/8 of them, which in 1024 is every pair."""
    rng = random.Random(" ".join(kinds))
    edges = [_edges(kind) for kind in kinds]
    if math.prod(map(len, edges)) <= count * 5 // 8:
        cases = list(itertools.product(*edges))
    else:
        cases = [[rng.choice(some) for some in edges] for _ in range(count // 2)]
    cases += [[_drawn(kind, rng) for kind in kinds] for _ in range(count - len(cases))]
    rng.shuffle(cases)
    return np.array(cases, np.uint64).T


class State(dict):
    """Registers by name, as uint64 [wave, lane], or [wave, 1] for a scalar one."""

    def __init__(self, lanes, registers):
        super().__init__(registers)
        self.lanes = lanes

    def _located(self, place, kind):
        name, _, part = {"vcc": f"s{VCC}", "exec": f"s{EXEC}"}.get(place, place).partition(".")
        bits = self.lanes if kind == "flag" and name != "scc" else width(kind)
        names = [name, f"{name[0]}{int(name[1:]) + 1}"] if bits == 64 else [name]
        return names, *PARTS.get(part, (0, max(bits, 32)))

    def read(self, place, kind):
        if place == "lane" or place[0].isdigit():
            return np.arange(self.lanes, dtype=np.uint64) if place == "lane" else np.uint64(int(place, 0))
        names, shift, _ = self._located(place, kind)
        bits = sum(self[name] << np.uint64(32 * n) for n, name in enumerate(names)) >> np.uint64(shift)
        if kind == "flag" and place != "scc":
            bits = bits >> self.read("lane", "u32")
        return bits & np.uint64(2 ** width(kind) - 1)

    def write(self, place, kind, bits, live=True, keeps_rest=False):
        names, shift, size = self._located(place, kind)
        if kind == "flag" and place != "scc":
            bits = ((bits * live) << self.read("lane", "u32")).sum(axis=1, keepdims=True)
        ones = 2 ** (width(kind) if keeps_rest and kind != "flag" else size) - 1 << shift
        for n, name in enumerate(names):
            field = np.uint64((ones >> 32 * n) % 2**32)
            words = self[name] & ~field | (bits << np.uint64(shift) >> np.uint64(32 * n)) & field
            self[name] = words[:, :1] if name[0] == "s" else np.where(live, words, self[name])


def _after(arch, code, state):
    numbers = {name: int(name[1:]) + 256 * (name[0] == "a") for name in state if name != "scc"}
    v, s = ({n: state[name] for name, n in numbers.items() if name[0] in banks} for banks in ("va", "s"))
    ended = execute(arch, code, v, s, state["scc"], groups=len(state["scc"]))
    words = {name: ended.s(n)[:, None] if name[0] == "s" else ended.v(n) for name, n in numbers.items()}
    words["scc"] = ended.scc[:, None]
    return State(state.lanes, {name: array.astype(np.uint64) for name, array in words.items()})


def random_state(arch, waves, is_masked=False):
    rng, lanes = np.random.default_rng(0), LANES[arch]
    state = {name: rng.integers(2**32, size=(waves, 1 if name[0] == "s" else lanes), dtype="u8") for name in REGISTERS}
    for n in range(2):
        state[f"s{EXEC + n}"] = rng.integers(0 if is_masked else 2**32 - 1, 2**32, (waves, 1), "u8")
    return State(lanes, state | {"scc": rng.integers(2, size=(waves, 1), dtype="u8")})


def check(arch, code, layout, compute, count=512, is_masked=False, saturating=False):
    """A place among the sources may also be `lane`, or a number that gives its bits."""
    if saturating:
        code = f"s_setreg_imm32_b32 hwreg(HW_REG_{'WAVE_' * (arch == 'gfx1250')}MODE, 23, 1), 1\n{code}"
    require(arch, code)
    results, sources = ([item.split(":") for item in side.split()] for side in layout.split("="))
    is_scalar = all(place[0] not in "va" and kind != "flag" for place, kind in results + sources if place != "scc")
    shape = (count, 1) if is_scalar else (count // LANES[arch], LANES[arch])
    state = random_state(arch, shape[0], is_masked)
    for (place, kind), bits in zip(sources, _cases(tuple(kind for _, kind in sources), count), strict=True):
        if place[0] in "vsae":
            state.write(place, kind, bits.reshape(shape), keeps_rest=True)
    actual = _after(arch, code, state)

    columns = [np.broadcast_to(state.read(*source), shape).ravel().tolist() for source in sources]
    cases = list(zip(*columns, strict=True))
    rows = [compute(*[decoded(kind, bits) for (_, kind), bits in zip(sources, case, strict=True)]) for case in cases]
    live = state.read("exec", "flag") == 1
    for n, (place, kind) in enumerate(results):
        # The mode is the vector unit's.
        saturates = saturating and kind.endswith("f16") and not is_scalar
        wanted = [encoded(kind, row[n] if len(results) > 1 else row, saturates) for row in rows]
        found = actual.read(place, kind).ravel().tolist()
        runs = [True] * count if is_scalar else live.ravel().tolist()
        for at, (case, want, got) in enumerate(zip(cases, wanted, found, strict=True)):
            if want != got and runs[at]:
                # Any NaN will do for a NaN.
                are_nans = math.isnan(decoded(kind, want)) and math.isnan(decoded(kind, got))
                assert are_nans, f"{arch} `{code}` of {[*map(hex, case)]} puts {got:#x} in {place}, not {want:#x}"
                wanted[at] = got
        state.write(place, kind, np.array(wanted, np.uint64).reshape(shape), live)
    wrong = [name for name in state if not np.array_equal(state[name], actual[name])]
    assert not wrong, f"{arch} `{code}` leaves other bits wrong in {wrong}"
