"""The whole layer: its reference, its bounds, the step at fault and the quantisation loss."""

import inspect
from dataclasses import replace

import pytest
import torch

import moeverify
import moeverify_references as ref
from moeverify.architectures import ASSUMED, IEEE
from moeverify.formats.quantizer import Quantizer
from moeverify.ops import parse_case
from moeverify.ops.moe import problem as layer
from moeverify.ops.problem import draw_problem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.requantized import requantized
from moeverify.oracle.summation import Numerics
from moeverify.suites import suite_cases
from moeverify_references.formats import BF16, round_to
from moeverify_suites.scorecard import SPECIMENS

FN = torch.float8_e4m3fn
STRICT, LOOSEST = Numerics(IEEE, tf32=False), Numerics(ASSUMED, tf32=True)
OPTIONS = ("activation", "swiglu_limit", "situ_beta", "situ_linear_beta", "bias1", "bias2", "doweight_stage1")


def draw(case):
    return draw_problem(parse_case(case) if isinstance(case, str) else case, torch.device("cpu"), FN)


def arguments(problem, **changes):
    found = {**problem.arguments(), "topk_ids": problem.routes.topk_ids, "topk_weights": problem.routes.topk_weights}
    return {name: found[name] for name in inspect.signature(ref.moe).parameters if name in found} | changes


def stored(values):
    return round_to(values, BF16).bfloat16()


def verdict(problem, returned, numerics=STRICT):
    form = problem.output_form(())
    return problem.judge(form.read(returned), form, lambda: problem.expected(numerics), numerics)


def chained(problem, spoilt=None):
    """The layer from the stages' own references. The step `spoilt` is off by a half in one block."""
    case, operands, routing = problem.case, problem.operands, (problem.routes.topk_ids, problem.routes.topk_weights)

    def passed_on(values, step):
        values = values.double().clone()
        values[-1, ..., :32] *= 1.5 if step == spoilt else 1
        codes, scales = ref.quantize(values, ref.E4M3FN)
        return values, codes.view(FN), scales

    _, *a = passed_on(operands["x"], 0)
    settings = {name: getattr(case, name) for name in (*OPTIONS[:4], "inter_dim_pad")}
    first = {"bias": operands.get("bias1"), "doweight": case.doweight_stage1, **settings}
    _, *h = passed_on(ref.stage1(*a, operands["w1"], operands["w1_scale"], *routing, **first), 1)
    second = {"bias": operands.get("bias2"), "doweight": not case.doweight_stage1, "inter_dim_pad": case.inter_dim_pad}
    out, *_ = passed_on(ref.stage2(*h, operands["w2"], operands["w2_scale"], *routing, **second), 2)
    return out, *a, *h


@pytest.mark.parametrize("fields", ["bias1=1,bias2=1,routing=dropped", "doweight_stage1=1,inter_dim_pad=32,bias1=1"])
def test_the_reference_is_the_two_stages_chained(fields):
    problem = draw(f"moe:activation=swiglu,{fields}")
    torch.testing.assert_close(ref.moe(**arguments(problem)), chained(problem)[0], rtol=1e-12, atol=1e-12)


def test_each_case_passes_the_reference_but_not_zeros_nor_an_ignored_option():
    for case in suite_cases("standard", "moe"):
        if case.T > 2000 or case.layout != "contiguous":
            continue
        problem = draw(case)
        values = ref.moe(**arguments(problem))
        assert verdict(problem, stored(values)).complaint is None, case
        if not problem.routes.live.any():
            continue
        assert verdict(problem, stored(values * 0), LOOSEST).complaint, case
        # Under the widest bounds, one token's output alone cannot tell gelu from silu.
        numerics = LOOSEST if case.T > 1 else STRICT
        form, pieces = problem.output_form(()), list(problem.expected(numerics))
        for name in OPTIONS:
            if not case.is_default(name):
                default = None if name.startswith("bias") else getattr(type(case), name)
                ignored = form.read(stored(ref.moe(**arguments(problem, **{name: default}))))
                assert problem.judge(ignored, form, pieces.__iter__, numerics).complaint, (name, case.id)


@pytest.mark.parametrize(("spoilt", "name"), [(0, "quantising the input"), (1, "stage 1"), (2, "stage 2")])
def test_intermediates_name_the_step_at_fault(spoilt, name):
    problem = draw("moe:")
    out, *intermediates = chained(problem, spoilt)
    assert verdict(problem, (stored(out), *intermediates), LOOSEST).complaint.startswith(name)
    assert verdict(problem, stored(out), LOOSEST).complaint


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("moe_truncates_its_input", "in quantising the input"),
        ("moe_swaps_gate_and_up", "in stage 1"),
        ("moe_gates_in_both_stages", "in stage 2"),
    ],
)
def test_an_output_alone_may_name_it_too(checker, name, step):
    result = checker.check(checker.describe(SPECIMENS[name].spec), parse_case(SPECIMENS[name].witness))
    assert result.explanation.fits[result.cause].startswith(step)


@pytest.mark.parametrize("numerics", [STRICT, LOOSEST])
def test_most_exact_data_leaves_one_answer_on_any_device(numerics):
    estimates = [piece.estimate for piece in draw("moe:T=200,data=exact").expected(numerics)]
    points = sum(int(((each.low == each.high) & (each.value != 0)).sum()) for each in estimates if each)
    assert points > 200 * 64 / 2


@pytest.mark.parametrize("fmt", [ref.E4M3FN, ref.E4M3FNUZ])
@pytest.mark.parametrize("width", [0, 2.0**-12, 2.0**-5, 2.0])
def test_any_value_in_an_interval_requantises_within_its_reach(fmt, width):
    generator = torch.Generator().manual_seed(0)
    value, binades = torch.randn((2, 512, 64), generator=generator, dtype=torch.float64)
    value = value * 2.0 ** (binades * 6).round()
    radius = value.abs() * width
    codes, scales, found = requantized(Estimate.exactly(value).widened(radius), Quantizer(fmt, 32))
    centre = ref.dequantize(codes, scales, fmt)
    for turn in range(12):
        moved = value + radius * (4 * torch.rand(value.shape, generator=generator) - 2).clamp(-1, 1)
        moved = round_to(moved, BF16) if turn % 2 else moved
        assert ((ref.dequantize(*ref.quantize(moved, fmt), fmt) - centre).abs() <= found.reach).all()
    assert width > 2.0**-12 or (found.reach == 0).double().mean() > 0.9


def test_on_long_sums_the_rms_limit_sees_what_the_intervals_admit():
    problem = draw("moe:T=1,E=2,top_k=1,D=7168,I=512,routing=single")
    values = ref.moe(**arguments(problem))
    right, low = (verdict(problem, stored(values * gain), LOOSEST) for gain in (1, 0.8))
    assert (right.complaint, right.blind) == (None, False)
    assert low.complaint.startswith("every element is within its bound")


@pytest.mark.parametrize("sequence", ["linear", "permuted", "zero_padded"])
def test_a_related_call_keeps_its_intermediates(check, sequence):
    assert check("moe_layer", f"moe:T=5,bias2=1,data=rounding,sequence={sequence}").status == "passed"


def test_small_batches_give_the_same_answer(monkeypatch):
    monkeypatch.setattr(layer, "_BATCH_ELEMENTS", 500)
    problem = draw("moe:routing=dropped,bias2=1")
    values, visits = torch.zeros((2, 33, 64), dtype=torch.float64)
    for piece in problem.expected(STRICT):
        visits[piece.rows, piece.columns] += 1
        if piece.estimate is not None:
            values[piece.rows, piece.columns] = piece.estimate.value
    assert (visits == 1).all()
    torch.testing.assert_close(values, ref.moe(**arguments(problem)), rtol=1e-11, atol=1e-11)


def test_quantisation_loss_is_reported_apart_from_the_kernels_error(moeverify):
    cases = ("--case", "moe:", "--case", "moe:intermediates=0", "--case", "stage2:")
    assert moeverify("run", *cases, "-n", 1, "--out", "out").returncode == 0
    accuracies = {result["case"]: result["accuracy"] for result in moeverify.results()}
    assert accuracies.pop(parse_case("stage2:").id)["quantization_loss"] is None
    problem = draw("moe:")
    quantized, ideal = (ref.moe(**arguments(problem, fp8_dtype=fp8)) for fp8 in (FN, None))
    loss = float((quantized - ideal).norm() / ideal.norm())
    for accuracy in accuracies.values():
        assert accuracy["quantization_loss"] == pytest.approx(loss, rel=0.01)
        assert accuracy["relative_l2"] < loss / 4
    assert "| relative L2 | quantisation loss |" in (moeverify.folder / "out" / "report.md").read_text()


def test_a_layer_that_quantises_nothing_fails():
    problem = draw("moe:")
    assert verdict(problem, stored(ref.moe(**arguments(problem, fp8_dtype=None)))).complaint


def test_a_users_own_tensors_are_judged():
    problem = draw("moe:bias1=1,activation=gelu")
    given, values = arguments(problem), ref.moe(**arguments(problem))
    assert moeverify.verify(stored(values), **given)
    ungated = replace(problem, routes=replace(problem.routes, topk_weights=torch.ones(33, 2)))
    assert moeverify.verify(stored(ref.moe(**arguments(ungated))), **given).cause == "gates ignored"
    with pytest.raises(ValueError, match="w2 has shape"):
        moeverify.verify(stored(values), **{**given, "w2": given["w1"]})
