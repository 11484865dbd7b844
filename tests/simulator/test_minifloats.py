"""Conversions to and from 8-bit and 4-bit floats, against value-by-value models of AMD's manuals."""

import math
from functools import cache
from itertools import cycle, pairwise
from random import Random

import isa
import numpy as np
import pytest
from isa import ALL, EXEC, GFX9, GFX950, GFX1250, LANES, field, format_of, span
from snippets import execute

from moeverify.simulator import minifloats
from moeverify.simulator.outcome import Unsupported

BEFORE = 0x1234_5678_9ABC_DEF0_0FED_CBA9_8765_4321_1357_9BDF_2468_ACE0_1122_3344_5566_7788
# One lane of each wave is masked.
MASK = isa.EVERY_LANE ^ 1 << 9


def saturation(arch, flag):
    return f"s_setreg_imm32_b32 hwreg(HW_REG_{'' if arch in GFX9 else 'WAVE_'}MODE, 23, 1), {flag}"


def convert(arch, line, sources, count, saturates=0):
    """`sources` maps a first register to their number and a value for each lane. The result is from v20."""
    lanes, v = LANES[arch], isa.scalars(20, count, BEFORE)
    total = len(next(iter(sources.values()))[1])
    for first, (registers, values) in sources.items():
        v |= {n: np.reshape(words, (-1, lanes)) for n, words in isa.vectors(first, registers, values).items()}
    state = {"v": v, "s": isa.scalars(EXEC, 2, MASK), "groups": total // lanes}
    ended = isa.run(arch, f"{saturation(arch, saturates)}\n{line}", **state)
    isa.assert_refuses_unknown_modifier(arch, line, **state)
    results = [value for wave in range(total // lanes) for value in isa.lanes_of(ended, 20, count, wave)]
    assert set(results[9::lanes]) == {BEFORE % 2 ** (32 * count)}
    return [(lane, value) for lane, value in enumerate(results) if lane % lanes != 9]


def assert_same(form, code, expected, context):
    """Which NaN results is not modelled."""
    assert code == expected or (math.isnan(form.decode(code)) and math.isnan(form.decode(expected))), context


def scaled(value, exponent, direction):
    return math.nan if exponent == 255 else math.ldexp(value, direction * (exponent - 127))


def widening_forms(arch, kind, packing, narrow):
    """The opcode's suffix, its source, its modifiers, and the first item of the source that it converts."""
    if kind == "scalef32":
        parts = 4 if narrow == "fp4" or not packing else 2
        return [("", "v0", f"op_sel:[{n % 2},{n // 2},0]", n * (2 if packing else 1)) for n in range(parts)]
    if arch in GFX9:
        part, parts = ("WORD", 2) if packing else ("BYTE", 4)
        selected = [("_sdwa", "v0", f"src0_sel:{part}_{n}", n * 4 // parts) for n in range(parts)]
        return [("_e32", "v0", "", 0), *selected]
    if packing:
        return [("", "v0.l", "", 0), ("", "v0.h", "", 2), ("_e64", "v0.h", "op_sel:[1,0]", 2)]
    return [("_e32", "v0", "", 0), *(("_e64", "v0", f"byte_sel:{n}", n) for n in range(1, 4))]


def every_code(count):
    """Each byte of a lane's `count` takes every value in some live lane."""
    return [isa.join([(lane + lane // 256 + 37 * n) % 256 for n in range(count)], 8) for lane in range(320)]


def check_widening(arch, opcode, kind, packing, wide, narrow):
    source, target, items = format_of(narrow, arch), format_of(wide), 2 if packing else 1
    rng, data, count = Random(0), every_code(4), items * target.bits // 32
    # Only a scale's exponent counts.
    scales = [rng.choice([0, 1, 254, 255, *range(110, 145)]) << 23 | rng.getrandbits(32) & 0x807FFFFF for _ in data]
    for suffix, operand, modifiers, first in widening_forms(arch, kind, packing, narrow):
        line = f"{opcode}{suffix} {span(20, count)}, {operand}{', v8' if kind else ''} {modifiers}"
        for lane, result in convert(arch, line, {0: (1, data), 8: (1, scales)}, count):
            for n in range(items):
                value = source.decode(field(data[lane], source.bits, first + n))
                value = scaled(value, scales[lane] >> 23 & 255, 1) if kind else value
                assert_same(target, field(result, target.bits, n), target.encode(value), (line, lane))


def check_widening_of_eight(arch, opcode, wide, narrow):
    """A lane's scale is a byte that a lane of the lower half holds. The upper half may take the next byte."""
    source, target, rng = format_of(narrow), format_of(wide), Random(0)
    data = [rng.getrandbits(8 * source.bits) for _ in range(64)]
    scales = [isa.join([rng.choice([0, 254, 255, *range(110, 145)]) for _ in range(4)], 8) for _ in data]
    for selector in [0] if narrow == "fp4" else [0, 8]:
        line = f"{opcode} {span(20, target.bits // 4)}, {span(0, source.bits // 4)}, v8 scale_sel:{selector}"
        for lane, result in convert(arch, line, {0: (source.bits // 4, data), 8: (1, scales)}, target.bits // 4):
            byte = lane % 32 // 16 if narrow == "fp4" or selector == 8 else 0
            exponent = field(scales[lane // 32 * 32 + lane % 16], 8, byte)
            for n in range(8):
                value = scaled(source.decode(field(data[lane], source.bits, n)), exponent, 1)
                assert_same(target, field(result, target.bits, n), target.encode(value), (line, lane))
    with pytest.raises(Unsupported, match="scale_sel"):
        execute(arch, line.replace(f"scale_sel:{selector}", "scale_sel:1"))


@cache
def hard_values(source, target):
    """Codes of the target's values, of the ties between them, of each tie's neighbours, and of what overflows."""
    exact = [target.decode(code) for code in range(target.largest_code + 1)]
    exact.append(2 * exact[-1] - exact[-2])
    ties = [source.encode((low + high) / 2) for low, high in pairwise(exact)]
    codes = [*map(source.encode, exact), *(tie + step for tie in ties for step in (-1, 0, 1))]
    edges = [0, 1, ties[0], ties[-1], ties[-1] + 1, source.largest_code, source.encode(math.inf)]
    # The manuals do not say what NaN becomes in a format that has none.
    edges += [] if target.specials == "none" else [source.encode(math.nan)]
    sign = 1 << source.bits - 1
    return [code | sign * (n % 3 == 0) for n, code in enumerate(codes)] + 2 * (edges + [code | sign for code in edges])


def narrowing_forms(arch, kind, packing, narrow, operands):
    """The destination, the modifiers, and the first item of the destination that it writes."""
    if packing == "8":
        return [(span(20, 1 if narrow == "fp4" else 2), "", 0)]
    if arch in GFX1250:
        return [("v20.l", "", 0), ("v20.h", f"op_sel:[{'0,' * operands}1]", 2)]
    if narrow == "fp4":
        return [("v20", f"op_sel:[0,0,{n % 2},{n // 2}]", 2 * n) for n in range(4)]
    return [("v20", "", 0), ("v20", f"op_sel:[{'0,' * (operands + bool(kind))}1]", 2)]


def check_narrowing(arch, opcode, kind, packing, narrow, wide):
    source, target, items = format_of(wide), format_of(narrow, arch), int(packing or 2)
    codes, rng = hard_values(source, target), Random(0)
    rows, total = cycle(codes), -(-len(codes) // (60 * items)) * 64
    exponents = [rng.choice([127, 127, 125, 128]) if kind else 127 for _ in range(total)]
    # The values are scaled too, so that the quotients are the hard ones.
    data = [[source.encode(scaled(source.decode(next(rows)), e, 1)) for _ in range(items)] for e in exponents]
    registers, count = items * source.bits // 32, max(1, items * target.bits // 32)
    sources = {0: (registers, [isa.join(row, source.bits) for row in data])}
    sources[8] = 1, [exponent << 23 | rng.getrandbits(32) & 0x807FFFFF for exponent in exponents]
    operands = ["v0", "v1"] if (wide, items) == ("f32", 2) else [span(0, registers)]
    forms = narrowing_forms(arch, kind, packing, narrow, len(operands))
    for (destination, modifiers, first), saturates in zip(forms * (2 // len(forms) or 1), cycle([0, 1])):
        line = f"{opcode} {destination}, {', '.join(operands)}{', v8' if kind else ''} {modifiers}"
        for lane, result in convert(arch, line, sources, count, saturates):
            for n in range(32 * count // target.bits):
                expected = field(BEFORE, target.bits, n)
                if first <= n < first + items:
                    value = scaled(source.decode(data[lane][n - first]), exponents[lane], -1)
                    # gfx1250's scaled conversions turn an infinity into NaN where the others saturate.
                    if saturates and math.isinf(value) and packing == "8" and narrow != "fp4":
                        value = math.nan
                    expected = target.encode(value, saturates)
                assert_same(target, field(result, target.bits, n), expected, (line, saturates, lane))


WIDE, NARROW = "(f32|f16|bf16)", "(fp8|bf8|fp4)"
CHECKS = [
    (f"v_cvt_()(pk_)?(f32)_{NARROW}", ALL, check_widening),
    (f"v_cvt_()(pk_)(f16)_{NARROW}", GFX1250, check_widening),
    (f"v_cvt_(scalef32)_(pk_)?{WIDE}_{NARROW}", GFX950, check_widening),
    (f"v_cvt_scale_pk8_{WIDE}_{NARROW}", GFX1250, check_widening_of_eight),
    (f"v_cvt_()pk()_{NARROW}_(f32)", ALL, check_narrowing),
    (f"v_cvt_()pk()_{NARROW}_(f16)", GFX1250, check_narrowing),
    (f"v_cvt_(scalef32)_pk()_{NARROW}_{WIDE}", GFX950, check_narrowing),
    (f"v_cvt_(scalef32)_pk(8)_{NARROW}_{WIDE}", GFX1250, check_narrowing),
]


@pytest.mark.parametrize("opcode", minifloats.DECODERS)
def test_opcode(opcode):
    isa.check_by_table(CHECKS, opcode)


@pytest.mark.parametrize(
    ("arch", "line"),
    [("gfx950", "v_cvt_scalef32_pk_f16_bf8 v20, v0, v8"), ("gfx1250", "v_cvt_scale_pk8_f16_bf8 v[20:23], v[0:1], v8")],
)
def test_the_saturating_mode_clamps_an_overflow_of_fp16_but_keeps_an_infinity(arch, line):
    # -57344 and Inf, times 4.
    ended = isa.run(arch, f"{saturation(arch, 1)}\n{line}", v={0: 0x7CFB, 1: 0, 8: 129 << 23 | 129})
    assert ended.v(20)[0, 0] == 0x7C00_FBFF
