"""Matrix instructions, against element-by-element models of the layouts in AMD's manuals.

The values are small enough that every sum is exact, so no order of rounding can show.
"""

import math
import operator
from random import Random

import isa
import pytest
from isa import EXEC, GFX9, GFX950, GFX1250, LANES, format_of, span, vectors
from snippets import execute

from moeverify.simulator import matrix
from moeverify.simulator.outcome import Unsupported

A, B, C, SCALES = 0, 16, 32, 64
VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6]
FORMAT_NUMBERS = {"fp8": 0, "bf8": 1, "fp4": 4}
MIXTURES = [("fp8", "fp4"), ("fp4", "bf8"), ("bf8", "fp8"), ("fp4", "fp4")]


def operand(arch, rng, name, size, depth, is_mixed):
    """Random values as [row, k], the integers that the lanes hold, and how many registers those fill."""
    if name in ("i8", "u8"):
        bits, codes = 8, {isa.signed(code, 8) if name == "i8" else code: code for code in range(256)}
    else:
        bits, codes = format_of(name).bits, {value: format_of(name, arch).encode(value) for value in VALUES}
    values, lanes = [rng.choices(list(codes), k=depth) for _ in range(size)], [0] * LANES[arch]
    for row in range(size):
        for k in range(depth):
            lane, item = isa.input_place(arch, size, depth, bits, is_mixed, row, k)
            # xf32 drops the 13 low bits.
            lanes[lane] |= (codes[values[row][k]] | (0x1FFF if name == "xf32" else 0)) << bits * item
    return values, lanes, size * depth * bits // 32 // LANES[arch]


def check_product(arch, opcode, size, depth, names, modifiers="", scale=None, addend=None, mask=None):
    """`scale` gives the exponent for an operand, a row and a block of 32, from that operand's scale register."""
    rng, size, depth, is_mixed = Random(opcode + modifiers), int(size), int(depth), "f8f6f4" in opcode
    (a, a_lanes, a_count), (b, b_lanes, b_count) = (operand(arch, rng, name, size, depth, is_mixed) for name in names)
    v = vectors(A, a_count, a_lanes) | vectors(B, b_count, b_lanes)
    if scale:
        for n, values in enumerate((a, b)):
            v[SCALES + n] = [isa.join(rng.choices(range(126, 130), k=4), 8) for _ in range(LANES[arch])]
            for row in range(size):
                factors = [2.0 ** (scale(n, v[SCALES + n], row, block) - 127) for block in range(depth // 32)]
                values[row] = [value * factors[k // 32] for k, value in enumerate(values[row])]
    encode = (lambda value: value % 2**32) if "i32" in opcode else format_of("f32").encode
    count, before, expected = size * size // LANES[arch], [0] * LANES[arch], [0] * LANES[arch]
    for row in range(size):
        for column in range(size):
            lane, register = isa.output_place(arch, size, row, column)
            c = rng.randrange(-99, 99) if addend is None else addend
            before[lane] |= encode(c) << 32 * register
            expected[lane] |= encode(sum(map(operator.mul, a[row], b[column])) + c) << 32 * register
    # The result replaces C, which on gfx9 is in the accumulators.
    bank, first = ("a", 256 + C) if arch in GFX9 else ("v", C)
    sums = span(C, count, bank)
    line = f"{opcode} {sums}, {span(A, a_count)}, {span(B, b_count)}, {sums if addend is None else addend}"
    line += f"{f', v{SCALES}, v{SCALES + 1}' if scale else ''} {modifiers}"
    state = {"v": v | (vectors(first, count, before) if addend is None else {})}
    state["s"] = {} if mask is None else isa.scalars(EXEC, 2, mask)
    ended = isa.run(arch, line, **state)
    assert isa.lanes_of(ended, first, count) == expected, line
    assert ended.counters.matrix_flops == 2 * size * size * depth
    isa.assert_refuses_unknown_modifier(arch, line, **state)


def check_plain(arch, opcode, size, depth, a_name, b_name=None):
    names = a_name, b_name or a_name
    # MFMA ignores EXEC.
    check_product(arch, opcode, size, depth, names, mask=isa.SOME_LANES if arch in GFX9 else None)
    if size == "16":
        check_product(arch, opcode, size, depth, names, addend=2 if a_name == "i8" else 2.0)


def check_signs(arch, opcode, size, depth):
    for a_is_signed, b_is_signed in (0, 0), (0, 1), (1, 0), (1, 1):
        names = [("u8", "i8")[is_signed] for is_signed in (a_is_signed, b_is_signed)]
        modifiers = f"neg_lo:[{a_is_signed},{b_is_signed},0]" if a_is_signed or b_is_signed else ""
        check_product(arch, opcode, size, depth, names, modifiers)


def check_mixed_mfma(arch, opcode, is_scaled, size, depth):
    for number, names in enumerate(MIXTURES):
        chosen = number, (number + 1) % 4
        modifiers = f"cbsz:{FORMAT_NUMBERS[names[0]]} blgp:{FORMAT_NUMBERS[names[1]]}"
        selects = f"op_sel:[{chosen[0] % 2},{chosen[1] % 2},0] op_sel_hi:[{chosen[0] // 2},{chosen[1] // 2},0] "

        def scale(n, register, row, block, chosen=chosen):
            return isa.field(register[row + int(size) * block], 8, chosen[n])

        check_product(arch, opcode, size, depth, names, selects * bool(is_scaled) + modifiers, is_scaled and scale)


def check_mixed_wmma(arch, opcode, is_scaled, size, depth):
    for number, names in enumerate(MIXTURES):
        halves = divmod(number, 2)
        modifiers = [f"matrix_{side}_fmt:MATRIX_FMT_{name.upper()}" for side, name in zip("ab", names, strict=True)]
        if is_scaled:
            modifiers += [f"matrix_{side}_scale:MATRIX_SCALE_ROW1" for side, h in zip("ab", halves, strict=True) if h]

        def scale(n, register, row, block, halves=halves):
            return isa.field(register[row + 16 * halves[n]], 8, block)

        check_product(arch, opcode, size, depth, names, " ".join(modifiers), is_scaled and scale)


SHAPE = r"(16|32)x\d+x(\d+)"
CHECKS = [
    (f"v_mfma_f32_{SHAPE}_(xf32)", ["gfx942"], check_plain),
    (r"v_mfma_f32_(16)x16x(32)_(b?f16)", GFX950, check_plain),
    (r"v_mfma_f32_(32)x32x(16)_(b?f16)", GFX950, check_plain),
    (r"v_mfma_i32_(16)x16x(64)_(i8)", GFX950, check_plain),
    (r"v_mfma_i32_(32)x32x(32)_(i8)", GFX950, check_plain),
    (f"v_mfma_[fi]32_{SHAPE}_(f32|f16|bf16|i8|fp8|bf8)(?:_(fp8|bf8))?", GFX9, check_plain),
    (f"v_mfma(_scale)?_f32_{SHAPE}_f8f6f4", GFX950, check_mixed_mfma),
    (f"v_wmma_f32_{SHAPE}_(f32|f16|bf16|fp8|bf8)(?:_(fp8|bf8))?", GFX1250, check_plain),
    (f"v_wmma_i32_{SHAPE}_iu8", GFX1250, check_signs),
    (f"v_wmma(_scale)?_f32_{SHAPE}_f8f6f4", GFX1250, check_mixed_wmma),
]


@pytest.mark.parametrize("opcode", matrix.DECODERS)
def test_opcode(opcode):
    isa.check_by_table(CHECKS, opcode)


SCALED = {
    "gfx950": "v_mfma_scale_f32_16x16x128_f8f6f4 v[32:35], v[0:7], v[0:7], 0, {}, {} op_sel_hi:[0,0,0]",
    "gfx1250": "v_wmma_scale_f32_16x16x128_f8f6f4 v[32:39], v[0:15], v[0:15], 0, {}, {}",
}


@pytest.mark.parametrize(
    ("arch", "scales", "factor"),
    [
        ("gfx950", ("v64", "v65"), math.nan),
        ("gfx1250", ("v64", "v65"), math.nan),
        ("gfx950", ("v64", "v66"), 2.0**-126),
        ("gfx1250", ("v64", "v66"), 2.0**-126),
        # The constant 0 means no scaling, and a scalar register gives its lowest byte to every block.
        ("gfx1250", ("v64", "0"), 2),
        ("gfx1250", ("v64", "s0"), 8),
    ],
)
def test_special_scales(arch, scales, factor):
    ones = dict.fromkeys(range(16), 0x38383838)
    v = ones | {64: 0x80808080, 65: 0xFFFFFFFF, 66: 0}
    code = int(isa.run(arch, SCALED[arch].format(*scales), v=v, s={0: 0x7F807E81}).v(32)[0, 0])
    assert format_of("f32").decode(code) == pytest.approx(128 * factor, rel=0, abs=0, nan_ok=True)


@pytest.mark.parametrize(
    ("arch", "line"),
    [
        ("gfx950", "v_mfma_f32_16x16x32_bf16 v[32:35], v[0:3], v[16:19], v[32:35]"),
        ("gfx1250", "v_wmma_f32_16x16x32_bf16 v[32:39], v[0:7], v[16:23], v[32:39]"),
    ],
)
def test_later_chips_round_the_exact_sum_once(arch, line):
    # Each product is an eighth of C's last place, and would be lost if it were added alone.
    bf16, f32 = format_of("bf16"), format_of("f32")
    v = dict.fromkeys(range(8), bf16.encode(0.25) * 0x10001) | dict.fromkeys(range(16, 24), bf16.encode(1) * 0x10001)
    ended = isa.run(arch, line, v=v | dict.fromkeys(range(32, 40), f32.encode(2**24)))
    assert ended.v(32)[0, 0] == f32.encode(2**24 + 8)


@pytest.mark.parametrize(
    ("arch", "line"),
    [
        ("gfx942", "v_mfma_f32_16x16x16_f16 v[32:35], v[0:1], v[2:3], 0 blgp:1"),
        ("gfx942", "v_mfma_f32_16x16x16_f16 v[32:35], v[0:1], v[2:3], 0 cbsz:1 abid:1"),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4 v[32:35], v[0:5], v[8:15], 0 cbsz:2"),
        ("gfx1250", "v_wmma_f32_16x16x32_f16 v[32:39], v[0:7], v[8:15], v[32:39] neg_lo:[0,0,1]"),
        ("gfx1250", "v_wmma_i32_16x16x64_iu8 v[32:39], v[0:7], v[8:15], v[32:39] clamp"),
        (
            "gfx1250",
            "v_wmma_scale_f32_16x16x128_f8f6f4 v[32:39], v[0:15], v[0:7], 0, v64, v65"
            " matrix_b_fmt:MATRIX_FMT_FP4 matrix_b_scale_fmt:MATRIX_SCALE_FMT_E4M3",
        ),
    ],
)
def test_a_form_that_is_not_modelled_is_refused(arch, line):
    with pytest.raises(Unsupported):
        execute(arch, line)
