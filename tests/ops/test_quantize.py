"""quantize is compared byte for byte, on data that reaches each rule's corners."""

from contextlib import closing

import pytest
import torch

import moeverify_references as ref
from moeverify.child.target import Conditions
from moeverify.ops import case_type, parse_case
from moeverify.ops.problem import draw_problem
from moeverify.runner.checker import Checker
from moeverify_references.formats import FORMAT_OF_DTYPE, round_to, spacing
from moeverify_references.mx import in_blocks

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
DATA = case_type("quantize").domains()["data"].choices
FORMATS = pytest.mark.parametrize(("mx_format", "fp8"), [("mxfp8", FN), ("mxfp8", FNUZ), ("mxfp4", FN)])


def draw(fields, fp8=FN):
    return draw_problem(parse_case(f"quantize:{fields}"), torch.device("cpu"), fp8)


def format_of(problem):
    return ref.E2M1 if problem.case.mx_format == "mxfp4" else FORMAT_OF_DTYPE[problem.fp8]


def answer(problem):
    return list(ref.quantize(problem.operands["x"], format_of(problem), ref.ScaleRule(problem.case.scale_rule)))


def scaled(problem):
    return (in_blocks(problem.operands["x"].double()) / ref.decode_e8m0(answer(problem)[1])[..., None]).flatten(1)


@FORMATS
@pytest.mark.parametrize("rule", list(ref.ScaleRule))
def test_the_reference_passes_and_one_changed_bit_does_not(mx_format, fp8, rule):
    for data in DATA:
        problem = draw(f"mx_format={mx_format},scale_rule={rule.value},data={data},dtype=fp32", fp8)
        assert problem.accepts(answer(problem))
        column = int(scaled(problem)[7].abs().argmin()) // (2 if mx_format == "mxfp4" else 1)
        for index, at, bit in ((0, column, 0x01), (0, column, 0x80), (1, 3, 0x01)):
            changed = answer(problem)
            changed[index][7, at] ^= bit
            assert "at token 7, " in problem.compared(changed).complaint


def test_only_overflow_and_blocks_under_a_nan_scale_are_free():
    problem = draw("scale_rule=round_down,extra=scale_extremes")
    codes, scales = answer(problem)
    overflows, spoilt = scaled(problem).abs() > 464, (scales == 255).repeat_interleave(32, dim=1)
    assert overflows.any()
    assert spoilt.any()
    assert problem.compared([codes ^ 1, scales]).wrong == (~overflows & ~spoilt).sum()


@FORMATS
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_the_data_lives_up_to_its_names(mx_format, fp8, dtype):
    problems = {data: draw(f"T=150,mx_format={mx_format},dtype={dtype},data={data}", fp8) for data in DATA}
    fmt, inputs = format_of(problems["exact"]), {data: p.operands["x"].double() for data, p in problems.items()}
    maxima = {data: in_blocks(x).abs().amax(-1) for data, x in inputs.items()}
    assert all((x.isfinite() & ((x == 0) | (x.abs() >= 2.0**-126))).all() for x in inputs.values())
    assert torch.equal(ref.dequantize(*answer(problems["exact"]), fmt), inputs["exact"])
    values = scaled(problems["rounding"])
    ties = (round_to(values, fmt) - values).abs() == spacing(values, fmt) / 2
    assert ties.double().mean() > 0.25
    assert (ties & (values.abs() < fmt.least_normal)).any()
    assert (maxima["wide"] == 0).any()
    assert (inputs["wide"].signbit() & (inputs["wide"] == 0)).any()
    unit = FORMAT_OF_DTYPE[problems["exact"].operands["x"].dtype].unit_roundoff * 2
    significands = set((2 * torch.frexp(maxima["boundary"]).mantissa).flatten().tolist())
    assert significands >= {1, 1 + unit, 2 - unit, 1.75 - unit, 1.75, 1.75 + unit}
    assert dtype == "fp16" or ((maxima["tiny"] > 0) & (maxima["tiny"] / fmt.largest < 2.0**-126)).any()


def test_the_built_in_kernel_writes_fnuz(machine, check):
    with closing(Checker(machine, Conditions("gfx942"))) as checker:
        for data in DATA:
            result = check("moe_quantize", f"quantize:dtype=fp32,data={data}", using=checker)
            assert (result.status, "HAS_NEGATIVE_ZERO=False" in result.launches[0]) == ("passed", True)
