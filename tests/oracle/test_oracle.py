"""The oracle agrees with the references, passes what is permitted and fails what is not."""

import inspect
from dataclasses import replace

import pytest
import torch

import moeverify_references as ref
from moeverify.architectures import ARCHITECTURES, IEEE
from moeverify.child.target import Conditions, Target
from moeverify.ops import op_names, parse_case
from moeverify.ops.problem import draw_problem
from moeverify.oracle import expectation
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.judge import judge
from moeverify.oracle.output import Output, OutputForm
from moeverify.oracle.summation import Numerics
from moeverify.records.machine import Machine
from moeverify.suites import suite_cases
from moeverify_references.formats import BF16, FORMAT_OF_DTYPE, round_to, spacing
from moeverify_references.route_out import decode_route_out, encode_route_out
from moeverify_references.stages import stage2_routes

CPU = torch.device("cpu")
STRICT = Numerics(IEEE, tf32=False)
LOOSEST = Numerics(ARCHITECTURES["gfx950"].accumulator, tf32=True)
INTERPRETER = Target.on(Machine("", 1, 1 << 34, [], {}), None, Conditions())
# The ops that are one product on sorted routes, with their references. The others are in tests/ops.
PRODUCTS = {"dgrad": ref.dgrad, "gemm": ref.gemm, "stage1": ref.stage1, "stage2": ref.stage2, "wgrad": ref.wgrad}
OTHER_OPS = ("activation", "align", "backward", "gate_grad", "moe", "quantize", "reduce", "router", "sort")


def draw(case):
    return draw_problem(parse_case(case) if isinstance(case, str) else case, CPU, torch.float8_e4m3fn)


def reference(problem, **changes):
    case, routes = problem.case, problem.routes
    arguments = {**problem.arguments(), "topk_ids": routes.topk_ids, "topk_weights": routes.topk_weights, **changes}
    function = PRODUCTS[case.op]
    offered = {**arguments, "num_experts": case.E}
    arguments = {name: offered[name] for name in inspect.signature(function).parameters if name in offered}
    if case.op == "gemm" and not offered["doweight"]:
        del arguments["topk_weights"]
    if case.op == "stage2":
        if not case.reduce:
            return stage2_routes(**arguments)
        if case.out_mode == "fp8":
            return decode_route_out(encode_route_out(stage2_routes(**arguments))).sum(1)
    return function(**arguments)


def stored(problem, values):
    if getattr(problem.case, "requantize", False):
        codes, scales = ref.quantize(values, ref.E4M3FN)
        return Output(codes.view(torch.float8_e4m3fn), scales)
    if (dtype := problem.output_form(()).dtype) is None:
        return problem.output_form(()).read(encode_route_out(values).flatten(0, 1))
    return problem.output_form(()).read(round_to(values, FORMAT_OF_DTYPE[dtype]).to(dtype))


def verdict(problem, output, numerics=STRICT, statistics=False):
    sampling = problem.sampling(numerics) if statistics else None
    return judge(output, problem.output_form(()), problem.expected(numerics), sampling)


def test_no_op_is_overlooked():
    assert sorted([*PRODUCTS, *OTHER_OPS]) == sorted(op_names())


@pytest.mark.parametrize("op", PRODUCTS)
def test_each_case_passes_the_reference_but_not_zeros_nor_an_ignored_option(op):
    for case in suite_cases("standard", op):
        if INTERPRETER.obstacle(case) or case.extra != "none":
            continue
        problem = draw(case)
        values = reference(problem)
        assert verdict(problem, stored(problem, values)).complaint is None, case
        if not problem.routes.live.any():
            continue
        assert verdict(problem, stored(problem, values * 0), LOOSEST).complaint, case
        # A limit of 0 means none, stage 1's padding only spares work, and the others change shapes or formats.
        for name in {"activation", "swiglu_limit", "situ_beta", "situ_linear_beta", "bias", "doweight"} & set(
            vars(case)
        ):
            if not case.is_default(name) and (name, getattr(case, name)) != ("swiglu_limit", 0):
                ignored = reference(problem, **{name: None if name == "bias" else getattr(type(case), name)})
                assert verdict(problem, stored(problem, ignored), LOOSEST).complaint, (name, case.id)


@pytest.mark.parametrize(
    "case_id",
    [
        "wgrad:routing=empty",
        "dgrad:routing=dropped",
        "dgrad:routing=dropped,input_per_route=1",
        "stage1:bias=1,routing=dropped",
        "stage2:bias=1,routing=dropped",
        "stage2:T=40,E=9,routing=skewed",
    ],
)
@pytest.mark.parametrize("elements", [300, 6000])  # An expert in several pieces, and several experts in one.
def test_small_pieces_cover_the_output_once_with_the_references_values(case_id, elements, monkeypatch):
    monkeypatch.setattr(expectation, "PIECE_ELEMENTS", elements)
    monkeypatch.setattr("moeverify.product.token_sums._BAND_ELEMENTS", 700)
    problem = draw(case_id)
    expected = reference(problem).flatten(0, -2)
    values, visits = torch.zeros_like(expected), torch.zeros_like(expected)
    for piece in problem.expected(STRICT):
        visits[piece.rows, piece.columns] += 1
        if piece.estimate is not None:
            values[piece.rows, piece.columns] = piece.estimate.value
    torch.testing.assert_close(values, expected, rtol=1e-11, atol=1e-11)
    judged = problem.routes.live.reshape(-1, 1) if "slot" in problem.output_form(()).axes else 1
    assert (visits == judged).all()


@pytest.mark.parametrize(
    "case_id",
    [
        "wgrad:",
        "wgrad:dtype=fp16",
        "wgrad:dtype=fp32",
        "dgrad:top_k=1",
        "dgrad:dtype=fp32",
        "dgrad:input_per_route=1",
        "stage2:top_k=1,bias=1",
    ],
)
@pytest.mark.parametrize("data", ["exact", "rounding"])
def test_exact_data_leaves_one_answer_on_any_device(case_id, data):
    problem = draw(f"{case_id},data={data}")
    right = stored(problem, reference(problem)).values
    neighbours = torch.nextafter(right, torch.full_like(right, torch.inf))
    assert verdict(problem, Output(neighbours), LOOSEST).accuracy.wrong == right.numel()


def test_saturated_silu_leaves_one_answer():
    problem = draw("stage1:data=exact,requantize=0,doweight=1")
    right = stored(problem, reference(problem)).values
    saturated = right.abs() > 1
    off = torch.where(saturated, torch.nextafter(right, torch.zeros_like(right)), right)
    assert verdict(problem, Output(off), LOOSEST).accuracy.wrong == saturated.sum() > right.numel() / 3


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_one_bad_element_among_thousands_fails(poison):
    problem = draw("stage2:T=200,D=256")
    output = stored(problem, reference(problem))
    output.values[199, 255] = poison
    assert "1 of 51200 elements are wrong (1 of them NaN or Inf)" in verdict(problem, output).complaint
    assert "(token 199, d 255)" in verdict(problem, output).complaint


def test_the_statistics_catch_what_a_slack_bound_lets_through():
    problem = draw("wgrad:T=4000,E=2,top_k=1,N=256,K=256")
    values = reference(problem)
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)) * values.std()
    assert verdict(problem, stored(problem, values), statistics=True).complaint is None
    assert "the RMS error is" in verdict(problem, stored(problem, values + 0.01 * noise), statistics=True).complaint
    assert "the bias is" in verdict(problem, stored(problem, values + 0.006 * values.std()), statistics=True).complaint


def test_a_sum_of_one_sign_may_be_truncated_only_on_a_device_that_does_so():
    problem = draw("wgrad:T=7168,E=1,top_k=1,N=16,K=16,dtype=fp32,gated=0,data=positive")
    low = stored(problem, reference(problem) * (1 - 477 * 2.0**-24))
    hopper = Numerics(ARCHITECTURES["sm_90"].accumulator, tf32=False)
    assert verdict(problem, low, hopper, statistics=True).complaint is None
    assert verdict(problem, low, STRICT, statistics=True).complaint


def test_an_operand_gated_in_fp32_may_be_cut_to_tf32_where_that_is_the_default():
    problem = draw("wgrad:T=2000,E=1,top_k=1,dtype=fp16,data=positive")
    gated = problem.operands["grad"].float() * problem.routes.topk_weights
    cut = (gated.view(torch.int32) & -(1 << 13)).view(torch.float32)
    output = stored(problem, reference(problem, grad=cut, topk_weights=None))
    assert verdict(problem, output, replace(STRICT, tf32=True), statistics=True).complaint is None
    assert "the bias is" in verdict(problem, output, statistics=True).complaint


def test_declared_roundings_widen_the_bound_and_nothing_else_does():
    problem = draw("stage2:top_k=1,I=32")
    ungated = round_to(reference(problem, doweight=False), BF16)
    rounded_early = stored(problem, ungated * problem.routes.topk_weights)
    assert verdict(problem, rounded_early).complaint
    assert verdict(problem, rounded_early, replace(STRICT, extra_roundings=1)).complaint is None


@pytest.mark.parametrize("case_id", ["stage1:doweight=1,requantize=0", "stage2:top_k=1"])
@pytest.mark.parametrize("name", ["bias", "topk_weights"])
def test_fine_data_shows_lost_bits_even_under_coarse_fp8_sums(case_id, name):
    problem = draw(f"{case_id},bias=1,data=fine")
    exact = {**problem.operands, "topk_weights": problem.routes.topk_weights}[name]
    assert verdict(problem, stored(problem, reference(problem, **{name: exact.half().float()})), LOOSEST).complaint


def test_a_subnormal_result_may_be_rounded_twice():
    value = torch.tensor([[1.5 * 2.0**-133 - 2.0**-152]], dtype=torch.float64)
    pieces = [Piece(torch.tensor([0]), Estimate.exactly(value))]
    form = OutputForm({"row": 1, "i": 1}, CPU, torch.bfloat16)
    assert judge(Output(value.float().bfloat16()), form, pieces, None).complaint is None
    assert judge(Output((2 * value).float().bfloat16()), form, pieces, None).complaint


def test_a_case_whose_bound_admits_zeros_is_blind():
    problem = draw("wgrad:T=4000,E=1,top_k=1,N=4,K=4")
    output = stored(problem, reference(problem))
    assert not verdict(problem, output).blind
    assert verdict(problem, output, replace(STRICT, accumulates_in_output=True)).blind


def judge_block(values, code, elements, radius=0.0):
    value = torch.tensor([[*values, *[0.0] * (32 - len(values))]], dtype=torch.float64)
    estimate = Estimate.exactly(value).widened(radius * value.abs())
    codes = ref.encode(torch.tensor([[*elements, *[0.0] * (32 - len(elements))]]), ref.E4M3FN)
    output = Output(codes.view(torch.float8_e4m3fn), torch.tensor([[code]], dtype=torch.uint8))
    return judge(
        output, OutputForm({"row": 1, "i": 32}, CPU, None), [Piece(torch.tensor([0]), estimate)], None
    ).complaint


def test_mx_output_is_held_to_the_scale_rule():
    assert judge_block([448, 3], 127, [448, 3]) is None
    assert "its scale code is 128, not 127" in judge_block([448, 3], 128, [224, 1.5])
    assert judge_block([448, 3], 128, [224, 1.5], radius=1e-6) is None
    assert judge_block([448.5, 3], 127, [448, 3]) is None, "a bf16 rounding may come first"
    assert judge_block([452, 3], 127, [448, 3])
    assert judge_block([448, 17], 127, [448, 18]), "a tie goes to even"


def test_a_tiny_mx_block_need_only_be_finite_and_close():
    tiny = [3 * 2.0**-124, 2.0**-128]
    assert judge_block([], 85, []) is None
    assert judge_block(tiny, 0, [24, 0.5]) is None
    assert judge_block(tiny, 1, [12, 0]) is None
    assert judge_block(tiny, 85, [])
    assert judge_block([], 255, [])


def test_spacing_is_that_of_the_values_binade():
    assert spacing(torch.tensor([0, 1, -1.99, 256]), BF16).tolist() == [2.0**-133, 2.0**-7, 2.0**-7, 2]


@pytest.mark.parametrize("case_id", ["wgrad:routing=empty", "stage1:routing=dropped", "stage2:routing=dropped"])
def test_a_digest_follows_every_judged_bit_and_nothing_else(case_id, monkeypatch):
    problem = draw(case_id)
    form, values = problem.output_form(()), reference(problem).bfloat16()

    def digest(values):
        return judge(Output(values), form, problem.expected(STRICT), None).output_digest

    whole, rows = digest(values), values.flatten(0, -2)
    judged = torch.cat([piece.rows for piece in problem.expected(STRICT)])
    first, second = judged[rows[judged].any(1)][:2].tolist()
    flipped, swapped, junk = (rows.clone() for _ in range(3))
    flipped.view(torch.int16)[first, -1] ^= 1
    swapped[[first, second]] = rows[[second, first]]
    junk[~torch.isin(torch.arange(len(rows)), judged)] = 7
    assert [digest(other.view_as(values)) == whole for other in (flipped, swapped, junk)] == [False, False, True]
    monkeypatch.setattr(expectation, "PIECE_ELEMENTS", 300)
    monkeypatch.setattr("moeverify.product.token_sums._BAND_ELEMENTS", 700)
    assert digest(values) == whole
