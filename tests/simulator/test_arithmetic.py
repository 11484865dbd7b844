"""Every lanewise opcode of the simulator, against a model that was written from the ISA manuals."""

import re

import isa_floats
import pytest
from isa_integers import MODELS, TRUTH_TABLE
from isa_trials import LANES, assembles, check, width
from snippets import execute

from moeverify.simulator.lanewise import DECODERS
from moeverify.simulator.outcome import Unsupported

# They have a meaning only as a whole sequence.
DIVISION_STEPS = ("v_div_scale_f32", "v_div_fmas_f32", "v_div_fixup_f32")
# On gfx9, the 16-bit instructions that have `op_sel` keep the rest of their destination, and the older ones clear it.
KEEPS_HIGH_HALF = re.compile(r"v_(mad|fma|min3|max3|med3|bitop3)_.16|v_(add|sub)_i16")
NUMBERS = {
    "i16": (0x7FFF, 0x8000, 0xFFFF),
    "u16": (0x7FFF, 0x8000, 0xFFFF),
    "f16": (0xC248, 0x0123),
    "f32": (0xC0490FDB, 0x00012345),
}


def register(bank, first, bits):
    return f"{bank}[{first}:{first + 1}]" if bits == 64 else f"{bank}{first}"


def plain(arch, opcode, number, scalar_source):
    """The line, its layout and its model. The destination is register 0, and the sources are 4, 8 and 12."""
    signature, compute = MODELS[opcode.replace("v_dual_", "v_")]
    results, sources = (side.split() for side in signature.split("="))
    bank = "s" if opcode.startswith(("s_", "v_s_")) else "v"
    operands, layout = [], []
    for n, item in enumerate(results + sources):
        kind, _, implied = item.partition("@")
        is_source = n >= len(results)
        first = 4 * (n - len(results) + 1) if is_source else 0
        file = "s" if first == scalar_source else bank
        if "accvgpr" in opcode and ("write" if is_source else "read") not in opcode:
            file = "a"
        place, text = f"{file}{first}", register(file, first, width(kind))
        if implied in ("l", "h"):
            place, text = f"{place}.{implied}", None if n else text
        elif implied == "k":
            place = text = hex(NUMBERS[kind][number % len(NUMBERS[kind])])
        elif kind == "flag" and not implied:
            place, text = f"s{first + 2}", register("s", first + 2, LANES[arch])
        elif width(kind) == 16 and file == "v" and arch == "gfx1250":
            place, text = ("v0.l", None) if implied else (f"{place}.l", f"{text}.l")
        elif implied:
            place, text = f"{bank}0" if implied == "old" else implied, None
        elif width(kind) == 16 and KEEPS_HIGH_HALF.fullmatch(opcode):
            place += ".l"
        operands += [text] if text else []
        layout += ["="] * (n == len(results)) + [f"{place}:{kind}"]
    line = f"{opcode} {', '.join(operands)}" + f" bitop3:{TRUTH_TABLE:#x}" * ("bitop" in opcode)
    if opcode.startswith("v_dual_"):
        line = f"v_dual_mov_b32 v3, v3 :: {line}"
    return line, " ".join(layout), compute


def packed(arch, opcode, number, scalar_source):
    if opcode == "v_pk_mov_b32":
        return f"{opcode} v[0:1], v[4:5], v[8:9] op_sel:[0,1]", "v0:u32 v1:u32 = v4:u32 v9:u32", lambda a, b: (a, b)
    signature, compute = MODELS[opcode.replace("v_pk_", "v_")]
    kinds = signature.replace("=", "").split()
    files = ["s" if 4 * n == scalar_source else "v" for n in range(len(kinds))]
    lows, highs = [], []
    for n, (file, kind) in enumerate(zip(files, kinds, strict=True)):
        # gfx1250 reads one scalar word for both halves.
        second = 4 * n + (file == "v" or arch != "gfx1250")
        lows.append(f"{file}{4 * n}:f32" if kind == "f32" else f"{file}{4 * n}.l:{kind}")
        highs.append(f"{file}{second}:f32" if kind == "f32" else f"{file}{4 * n}.h:{kind}")
    line = f"{opcode} " + ", ".join(register(file, 4 * n, 2 * width(kinds[0])) for n, file in enumerate(files))
    layout, count = " ".join([lows[0], highs[0], "=", *lows[1:], *highs[1:]]), len(kinds) - 1
    return line, layout, lambda *sources: (compute(*sources[:count]), compute(*sources[count:]))


def trial(arch, opcode, number=0, scalar_source=None):
    return (packed if opcode.startswith("v_pk_") else plain)(arch, opcode, number, scalar_source)


def architectures(opcode):
    """The simulator's arithmetic is the same for both gfx9 chips, so one stands for both."""
    choices = [("gfx942", "gfx950"), ("gfx1250",)]
    if opcode.startswith("v_cmpx_"):
        del choices[0]  # gfx9's has a destination too, and is refused.
    elif re.fullmatch(r"v_(pk_)?(min3?|max3?|med3)_f\d+", opcode):
        del choices[1]  # gfx1250's assembler takes the name for that of the `_num` form.
    found = (next((arch for arch in some if assembles(arch, trial(arch, opcode)[0])), None) for some in choices)
    return [arch for arch in found if arch]


def check_division(arch):
    vcc, unused = ("vcc_lo", "null") if arch == "gfx1250" else ("vcc", "s[20:21]")
    code = f"""v_div_scale_f32 v20, {unused}, v8, v8, v4
        v_rcp_f32 v21, v20
        v_div_scale_f32 v22, {vcc}, v4, v8, v4
        v_fma_f32 v23, -v20, v21, 1.0
        v_fmac_f32 v21, v23, v21
        v_mul_f32 v23, v22, v21
        v_fma_f32 v24, -v20, v23, v22
        v_fmac_f32 v23, v24, v21
        v_fma_f32 v20, -v20, v23, v22
        v_div_fmas_f32 v20, v20, v21, v23
        v_div_fixup_f32 v0, v20, v8, v4
        s_mov_b{LANES[arch]} {vcc}, 0"""
    check(arch, code, "v0:f32 vcc:flag = v4:f32 v8:f32", lambda a, b: (isa_floats.divide(a, b), 0), count=2048)


@pytest.mark.parametrize("opcode", sorted(DECODERS))
def test_opcode(opcode):
    if opcode in DIVISION_STEPS:
        for arch in LANES:
            check_division(arch)
        return
    having = architectures(opcode) or ["gfx1250"]  # If none has it, `check` says so.
    for arch in having:
        # The keys leave out the lines that are the same for each number.
        trials = {line: rest for line, *rest in (trial(arch, opcode, number) for number in range(3))}
        for line, (layout, compute) in trials.items():
            check(arch, line, layout, compute, count=1024 if arch == having[0] and len(trials) == 1 else 256)
        # A scalar source is an array of another shape. Some lanes are off.
        for source in (4, 8, 12):
            line, layout, compute = trial(arch, opcode, scalar_source=source)
            if line not in trials and assembles(arch, line):
                check(arch, line, layout, compute, count=128, is_masked=True)


@pytest.mark.parametrize(
    "line",
    [
        "v_div_scale_f32 v0, vcc, v4, v8, v4",
        "v_div_fmas_f32 v0, v4, v8, v12",
        "v_div_fixup_f32 v0, v4, v8, v12",
    ],
)
def test_a_step_of_division_is_refused_in_inline_assembly(line):
    assert assembles("gfx942", line)
    with pytest.raises(Unsupported, match="in inline assembly"):
        execute("gfx942", f";;#ASMSTART\n{line}\n;;#ASMEND")
