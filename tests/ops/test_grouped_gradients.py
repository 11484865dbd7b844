"""What a training kernel is given: grouped and padded rows, and blocks of scales that run along them."""

import pytest
import torch

import moeverify
import moeverify_references as ref
from moeverify.architectures import IEEE
from moeverify.cases.case import WITHOUT_DROPS
from moeverify.child.loading import LoadedKernel
from moeverify.child.target import Target
from moeverify.child.trial import Trial
from moeverify.errors import UsageError
from moeverify.memory import Poison
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem, judged_in_turn
from moeverify.oracle.output import Arrays
from moeverify.oracle.summation import Numerics
from moeverify.records.kernel_info import KernelInfo
from moeverify.suites import suite_cases

IN_MX = "wgrad:T=90,top_k=1,gated=0,a_format=mxfp8,w_format=mxe5m2,block_size_m=128,routing=dropped"


def given(kernel, case_id):
    trial = Trial(
        LoadedKernel.of("kernel", kernel), parse_case(case_id), Target("gfx950", "gfx950", "interpreted", 0, IEEE)
    )
    return trial.arguments(trial.draw(), Poison.NAN)


def test_padding_is_zeros_under_finite_scales_for_a_kernel_that_cannot_tell_it():
    untold = given(lambda grad, grad_scale, padded_starts: None, IN_MX)
    told = given(lambda grad, grad_scale, padded_starts, unpadded_sizes: None, IN_MX)
    (first, *_), total = told["unpadded_sizes"].tolist(), int(told["padded_starts"][-1])
    assert first < 32
    assert not untold["grad"][first:128].float().any()
    assert (untold["grad_scale"][: total // 32] != 255).all()
    assert told["grad"][first:128].float().isnan().all()
    assert (told["grad_scale"][:4] == 255).all(1).tolist() == [False, True, True, True]


def test_each_block_of_sorted_rows_has_scales_of_its_own():
    scales = given(lambda grad, grad_scale, padded_starts: None, IN_MX.replace("mxfp8", "fp8.128x1"))["grad_scale"]
    assert len(scales[:4].unique(dim=0)) == 4


def test_one_operand_may_come_sorted_and_the_other_not():
    kernel = moeverify.kernel("wgrad", sorted_operands=["grad"], index_dtype="int64")(
        lambda grad, input, row_tokens: None
    )
    found, plain = given(kernel, "wgrad:gated=0"), given(lambda grad, input: None, "wgrad:gated=0")
    assert found["row_tokens"].dtype == torch.int64
    assert torch.equal(found["grad"], plain["grad"][found["row_tokens"]])
    assert torch.equal(found["input"], plain["input"])


def test_a_kernel_that_needs_all_its_routes_keeps_the_largest_cases():
    kernel = KernelInfo("k", ["grad", "input", "group_sizes"], conventions={"needs_all_routes": True})
    cases = kernel.fitted(suite_cases("standard", "wgrad"))
    assert not {case.routing for case in cases} & WITHOUT_DROPS.keys()
    assert any(case.T == 65_600 for case in cases)
    assert kernel.obstacle(parse_case("wgrad:gated=0,routing=dropped")) == "the kernel takes no dropped routes"


@pytest.mark.parametrize(
    ("parameters", "sorted_operands", "cause"),
    [("grad input gather_index", ["grads"], "Did you mean 'grad'"), ("grad input topk_ids", ["grad"], "their order")],
)
def test_sorted_operands_must_be_operands_with_an_order(parameters, sorted_operands, cause):
    with pytest.raises(UsageError, match=cause):
        KernelInfo("k", parameters.split(), conventions={"sorted_operands": sorted_operands}).check_signature("wgrad")


def test_a_users_own_grouped_rows_are_judged():
    grad, input = torch.randn((2, 40, 32), generator=torch.Generator().manual_seed(0)).bfloat16()
    ids = torch.tensor([0] * 10 + [2] * 25 + [-1] * 5)[:, None]
    dw, rows = ref.wgrad(grad, input, ids, 3).bfloat16(), {"grad": grad, "input": input}
    assert moeverify.verify(dw, group_ends=torch.tensor([10, 10, 35]), **rows)
    assert moeverify.verify(dw, group_sizes=torch.tensor([10, 0, 26]), **rows).status == "mismatch"
    assert moeverify.verify(dw, group_starts=torch.tensor([0, 10, 10, 41]), **rows).status == "invalid"


def test_so_are_a_users_own_quantised_rows():
    arguments = given(lambda grad, grad_scale, input, input_scale, a_format, w_format, topk_ids: None, IN_MX)
    grad, input = (
        arguments[name].double() * ref.decode_e8m0(arguments[f"{name}_scale"]).repeat_interleave(32, 0)[:90]
        for name in ("grad", "input")
    )
    dw = ref.wgrad(grad, input, arguments["topk_ids"], 4)
    assert [bool(moeverify.verify((dw * by).bfloat16(), num_experts=4, **arguments)) for by in (1, 1.02)] == [
        True,
        False,
    ]


def test_the_references_of_a_combine_step_are_each_others_gradients():
    rows, gates = (torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2, 8), (3, 2)))
    ids, grad = torch.tensor([[0, 1], [-1, 1], [2, 0]]), torch.rand(3, 8, dtype=torch.float64)
    out = ref.reduce(rows, ids, 2, gates)
    torch.testing.assert_close(out[1], rows[1, 1] * gates[1, 1])
    torch.testing.assert_close(ref.gate_grad(grad, rows, ids, 2), torch.autograd.grad(out, gates, grad)[0])


def test_their_kernels_are_judged_on_a_users_own_tensors():
    rows, grad = torch.randn(9, 2, 64).bfloat16(), torch.randn(9, 64).bfloat16()
    routing, gates = {"topk_ids": torch.tensor([[0, -1]] * 9), "num_experts": 2}, torch.rand(9, 2) + 2
    out, dgates = ref.reduce(rows, *routing.values(), gates), ref.gate_grad(grad, rows, *routing.values())
    assert moeverify.verify(out.bfloat16(), route_out=rows, topk_weights=gates, **routing)
    assert not moeverify.verify(out.bfloat16(), route_out=rows, **routing)
    assert moeverify.verify(dgates.float(), grad=grad, route_out=rows, **routing)
    assert not moeverify.verify(dgates.float(), grad=grad, route_out=rows)


def test_rows_that_are_gated_beforehand_keep_the_kernels_conventions():
    kernel = moeverify.kernel("wgrad", out_holds="addend", out_dtype="fp32")(lambda grad, input, group_ends, out: None)
    gated, ungated = (given(kernel, f"wgrad:data=exact,gated={gated}")["out"] for gated in (1, 0))
    assert gated.dtype == torch.float32
    assert torch.equal(gated, ungated)


def test_the_bias_gradient_of_a_long_sum_of_small_integers_has_one_answer():
    case_id = "wgrad:T=300000,E=1,top_k=1,N=2,K=1,gated=0,bias_grad=1,data=rounding"
    problem = draw_problem(parse_case(case_id), torch.device("cpu"), torch.float8_e4m3fn)
    grad, input = (problem.operands[name].double() for name in ("grad", "input"))

    def is_right(offset):
        output = Arrays.of({"dw": (grad.T @ input)[None].bfloat16(), "db": (grad.sum(0) + offset)[None].bfloat16()})
        return not judged_in_turn(problem.parts(output, Numerics(IEEE, tf32=False))).complaint

    assert [is_right(0), is_right(1)] == [True, False]
