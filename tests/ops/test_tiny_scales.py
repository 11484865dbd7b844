"""A scale rule may be worked in fp32 or exactly. Wherever a scale is judged, both readings pass."""

import math
from fractions import Fraction

import pytest
import torch

import moeverify_references as ref
from moeverify.bundles import reproduce
from moeverify.formats.quantizer import Quantizer
from moeverify.ops import parse_case
from moeverify.ops.moe.problem import judge_input
from moeverify.ops.problem import draw_problem
from moeverify.ops.quantize.problem import QuantizeProblem
from moeverify.ops.stage2.problem import ROUTE_OUT
from moeverify.oracle.allowed import in_full
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.judge import judge
from moeverify.oracle.output import Arrays, Output, OutputForm
from moeverify.oracle.requantized import requantized
from moeverify.routing.routes import Routes
from moeverify_references.formats import FORMAT_OF_DTYPE, pack_nibbles
from moeverify_references.mx import exact_scale_codes, in_blocks, scale_codes
from moeverify_references.route_out import encode_route_out, split_route_out

FN, FNUZ, CPU = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.device("cpu")
FORMATS = pytest.mark.parametrize(("mx_format", "fp8"), [("mxfp8", FN), ("mxfp8", FNUZ), ("mxfp4", FN)])
READINGS = pytest.mark.parametrize("reading", [scale_codes, exact_scale_codes])
RULES = pytest.mark.parametrize("rule", list(ref.ScaleRule))
BY_LARGEST = (ref.ScaleRule.ROUND_UP, ref.ScaleRule.FLOOR)


def by_the_letter(amax, fmt, rule):
    """The contract's table, in fractions."""
    size = Fraction(amax)
    if rule is ref.ScaleRule.EVEN:
        step = Fraction(2) ** (math.frexp(amax)[1] - 1 - fmt.mantissa_bits)
        size = round(size / step) * step
    quotient = size / Fraction(fmt.largest if rule in BY_LARGEST else 2**fmt.largest_exponent)
    in_least_scales = quotient * 2**127
    if rule in (ref.ScaleRule.ROUND_UP, ref.ScaleRule.CEIL):
        return max(math.ceil(in_least_scales) - 1, 0).bit_length()
    return max(math.floor(in_least_scales).bit_length() - 1, 0)


def maxima(x):
    return in_blocks(x.double()).abs().amax(-1)


def under(scales, x, fmt):
    codes = ref.encode(in_blocks(x.double()) / ref.decode_e8m0(scales)[..., None], fmt).flatten(-2)
    return pack_nibbles(codes) if fmt == ref.E2M1 else codes


def tiny(mx_format="mxfp8", fp8=FN, rule=ref.ScaleRule.ROUND_UP):
    """(the problem, its input, its format, its scales in fp32, its exact scales)."""
    case = parse_case(f"quantize:T=48,K=256,dtype=fp32,data=tiny,mx_format={mx_format},scale_rule={rule.value}")
    x = draw_problem(case, CPU, fp8).operands["x"]
    fmt = ref.E2M1 if mx_format == "mxfp4" else FORMAT_OF_DTYPE[fp8]
    x[0] *= 2.0**-30
    x[0, ::32] = 2.0 ** (fmt.largest_exponent - 126) * (1 - 2.0**-24)  # Here ROUND_DOWN has two readings.
    x[1, 0] = torch.finfo(torch.float32).max  # And here EVEN.
    readings = (reading(maxima(x), fmt, rule) for reading in (scale_codes, exact_scale_codes))
    return QuantizeProblem.of_input(case, x, fp8), x, fmt, *readings


@RULES
@pytest.mark.parametrize("fmt", [ref.E4M3FN, ref.E4M3FNUZ, ref.E2M1])
def test_the_readings_differ_only_where_the_contract_says(fmt, rule):
    binades = torch.tensor([*range(-149, -112), 0, 126, 127]).double().exp2()
    steps = (binades[:, None] * torch.tensor([1, 1.5, 1.75, 1.875, 1.9375])).float().flatten().view(torch.int32)
    amax = torch.cat([steps - 1, steps, steps + 1]).view(torch.float32)
    exact, in_fp32 = exact_scale_codes(amax, fmt, rule), scale_codes(amax, fmt, rule)
    assert exact.tolist() == [by_the_letter(value, fmt, rule) for value in amax.tolist()]
    quotient = amax.double() / (fmt.largest if rule in BY_LARGEST else 2**fmt.largest_exponent)
    if rule is ref.ScaleRule.EVEN:
        differ, codes = amax.double() >= 2.0**128 * (1 - fmt.unit_roundoff / 2), (255 - fmt.largest_exponent, 255)
    elif rule in (ref.ScaleRule.ROUND_DOWN, ref.ScaleRule.FLOOR):
        differ, codes = (quotient < 2.0**-126) & (quotient.float() == 2.0**-126), (0, 1)
    else:
        differ, codes = (quotient > 2.0**-150) & (quotient <= 2.0**-127), (0, 1)
    assert torch.equal(exact != in_fp32, differ)
    assert set(zip(exact[differ].tolist(), in_fp32[differ].tolist(), strict=True)) == (
        set() if rule is ref.ScaleRule.FLOOR else {codes}  # No fp32 value over M is that near a power of two.
    )
    assert exact_scale_codes(torch.tensor([math.inf, math.nan]), fmt, rule).tolist() == [255, 255]


@FORMATS
@pytest.mark.parametrize("rule", [rule for rule in ref.ScaleRule if rule is not ref.ScaleRule.FLOOR])
def test_a_quantiser_may_follow_either_reading_and_no_other(mx_format, fp8, rule):
    problem, x, fmt, in_fp32, exact = tiny(mx_format, fp8, rule)
    assert torch.equal(problem.reference()[1], in_fp32)
    assert problem.accepts([under(in_fp32, x, fmt), in_fp32])
    assert problem.accepts([under(exact, x, fmt), exact])
    assert "element codes are wrong" in problem.compared([under(in_fp32, x, fmt), exact]).complaint
    if rule is not ref.ScaleRule.EVEN:  # Its other scale is 255, under which elements are free.
        assert "element codes are wrong" in problem.compared([under(exact, x, fmt), in_fp32]).complaint
    for code in (0, 1, 2):
        scales = torch.full_like(exact, code)
        outside = int(((exact != code) & (in_fp32 != code)).sum())
        assert problem.compared([under(scales, x, fmt), scales]).complaint.startswith(f"{outside} of 384 scales")


def test_a_complaint_gives_both_codes():
    problem, x, fmt, in_fp32, exact = tiny()
    scales = torch.where(in_fp32 == exact, exact, 2)
    assert problem.compared([under(scales, x, fmt), scales]).complaint.endswith("got code 2, not 0 or 1")


def test_a_quantiser_that_changes_its_reading_is_not_deterministic():
    problem, x, fmt, *readings = tiny()
    first, second = (Arrays.of({"values": under(scales, x, fmt), "scales": scales}) for scales in readings)
    assert problem.differing_elements(first, second, None) == 32 * (readings[0] != readings[1]).sum() > 0
    assert problem.differing_elements(first, first, None) == 0


def tiny_results():
    """What a stage may have computed, from the binades in which the readings differ up to those in which they agree."""
    return tiny()[1][2:].double()


def verdicts(h, output):
    """Of the harness and of a bundle's script, as their complaints."""
    form = OutputForm({"row": len(h), "i": h.shape[1]}, CPU, None)
    pieces = [Piece(torch.arange(len(h)), Estimate.exactly(h))]
    allowed = in_full(output, form, pieces)
    forms = {str(output.values.dtype).removeprefix("torch."): {name: name for name in allowed}}
    try:
        reproduce.compare((output.values, output.scales), forms, output.block, allowed)
    except reproduce.Failure as failure:
        return judge(output, form, pieces, None).complaint, str(failure)
    return judge(output, form, pieces, None).complaint, None


@READINGS
@pytest.mark.parametrize("fp8", [FN, FNUZ])
def test_stage_1_and_the_layer_may_follow_either_reading(fp8, reading):
    h, fmt = tiny_results(), FORMAT_OF_DTYPE[fp8]
    scales = reading(maxima(h), fmt)
    (other,) = {scale_codes, exact_scale_codes} - {reading}
    right = Output(under(scales, h, fmt).view(fp8), scales)
    mixed = Output(under(other(maxima(h), fmt), h, fmt).view(fp8), scales)
    assert verdicts(h, right) == (None, None)
    assert all(verdicts(h, mixed))

    routes = Routes(torch.zeros(len(h), 1, dtype=torch.int32), torch.ones(len(h), 1), 1)
    assert judge_input(h, routes, right).complaint is None
    assert judge_input(h, routes, mixed).complaint

    codes, own_scales, found = requantized(Estimate.exactly(h), Quantizer(fmt, 32))
    reference = ref.dequantize(codes, own_scales, fmt)
    is_within = [
        (ref.dequantize(o.values, scales, fmt) - reference).abs() <= found.likely_reach for o in (right, mixed)
    ]
    assert [bool(mask.all()) for mask in is_within] == [True, False]


@pytest.mark.parametrize("fmt", [ref.E4M3FN, ref.E4M3FNUZ])
def test_the_layers_bf16_input_decodes_alike_under_both(fmt):
    """So one reference serves when the layer is judged end to end."""
    x = torch.arange(1 << 11, dtype=torch.int16).view(torch.bfloat16)
    x = x[x.double() <= fmt.largest * 2.0**-127, None].expand(-1, 32)
    zero, one = (torch.full((len(x), 1), code, dtype=torch.uint8) for code in (0, 1))
    assert torch.equal(*(ref.dequantize(under(scales, x, fmt), scales, fmt) for scales in (zero, one)))


def test_route_out_passes_with_and_without_its_floor():
    routes = tiny_results().bfloat16().double()
    codes, floored = split_route_out(encode_route_out(routes))
    groups = routes.unflatten(-1, (-1, 8))
    unfloored = torch.where(groups.abs().amax(-1) < 2.0**-119, 0, floored)
    finer = ref.encode(groups / ref.decode_e8m0(unfloored)[..., None], ref.E4M3FN).flatten(-2)
    assert verdicts(routes, Output(codes.view(FN), floored, ROUTE_OUT)) == (None, None)
    assert verdicts(routes, Output(finer.view(FN), unfloored, ROUTE_OUT)) == (None, None)
    assert all(verdicts(routes, Output(finer.view(FN), floored, ROUTE_OUT)))
