"""What is particular to dgrad: its permitted paths, its rows per route, and kernels that name no gates."""

from dataclasses import asdict

import pytest
import torch

import moeverify as library
import moeverify_references as ref
from moeverify.architectures import IEEE
from moeverify.bundles import reproduce
from moeverify.bundles.recording import regenerate
from moeverify.child.target import Target
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem
from moeverify.records.kernel_info import KernelInfo
from moeverify.runner.selection import Selection
from moeverify_suites.specimens.bases.torch_dgrad import TorchDgrad
from moeverify_suites.specimens.faulty.torch_dgrad import dgrad_adds_routes_in_output_dtype


def drawn(case_id):
    return draw_problem(parse_case(case_id), torch.device("cpu"), torch.float8_e4m3fn)


def arguments_of(case_id):
    problem = drawn(case_id)
    options = {name: getattr(problem.case, name) for name in ("grad_per_route", "input_per_route")}
    return {
        **problem.operands,
        **options,
        "topk_ids": problem.routes.topk_ids,
        "topk_weights": problem.routes.topk_weights,
    }


def test_rows_per_route_have_the_inputs_shape_and_only_live_ones_are_judged():
    given = arguments_of("dgrad:routing=dropped,input_per_route=1")
    dx, ids, gates = ref.dgrad(**given).bfloat16(), given["topk_ids"].flatten(), given["topk_weights"].flatten()
    dx[ids < 0] = torch.nan
    assert library.verify(dx, **given)
    assert "has shape (33, 2, 64), not (66, 64)" in library.verify(dx.view(33, 2, 64), **given).message
    silent = int(((ids >= 0) & (gates == 0)).nonzero()[0])
    dx[silent, 5] = 1
    assert f"(token {silent // 2}, slot {silent % 2}, k 5)" in library.verify(dx, **given).message


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda given: {"weight": given["weight"].mT}, r"weight has shape \[4, 64, 24\], not \[any, 24, any\]"),
        (lambda given: {"weight": given["weight"].half()}, "weight has dtype torch.float16"),
        (lambda given: {"grad": given["grad"].repeat(3, 1)[:67], "grad_per_route": True}, r"not \[66, 24\]"),
    ],
)
def test_held_tensors_that_do_not_fit_are_refused(change, complaint):
    given = arguments_of("dgrad:N=24")
    with pytest.raises(ValueError, match=complaint):
        library.verify(ref.dgrad(**given).bfloat16(), **given | change(given))


@pytest.mark.parametrize(
    ("kernel", "case_id", "declared"),
    [
        (dgrad_adds_routes_in_output_dtype, "dgrad:E=8,top_k=8,gated=0", {"accumulate": "output"}),
        (
            TorchDgrad(route=lambda rows, gates, weight: (rows @ weight) * gates),
            "dgrad:T=200,N=4096,K=8,top_k=1,data=positive",
            {"extra_roundings": 1},
        ),
    ],
)
def test_coarser_numerics_pass_only_if_declared(kernel, case_id, declared):
    given = arguments_of(case_id)
    dx = kernel(**given)
    if not parse_case(case_id).gated:
        del given["topk_weights"]
    assert not library.verify(dx, **given, arch="gfx950")
    assert library.verify(dx, **given, **declared, arch="gfx950")


@pytest.mark.parametrize("narrow_gate", [False, True])
def test_the_roundings_of_one_gated_row_may_all_lean_one_way(narrow_gate):
    given = arguments_of("dgrad:T=300,E=1,top_k=1,N=4096,K=8,data=positive")
    # Few significands, as after a quantisation.
    given["grad"] = given["grad"].to(torch.float8_e4m3fn).bfloat16()
    gates = given["topk_weights"].bfloat16() if narrow_gate else given["topk_weights"]
    dx = ref.dgrad((given["grad"] * gates).bfloat16(), given["weight"], given["topk_ids"])
    assert library.verify(dx.bfloat16(), **given, arch="gfx950")


def test_a_gate_may_be_rounded_to_a_subnormal():
    given = arguments_of("dgrad:dtype=fp16,top_k=1,data=positive")
    given |= {"grad": given["grad"] * 2**12, "topk_weights": given["topk_weights"] * 2**-20}
    rounded = ref.dgrad(**given | {"topk_weights": given["topk_weights"].half()})
    assert library.verify(rounded.half(), **given)
    assert not library.verify(rounded.half() * 2, **given)


def test_a_kernel_that_names_no_gates_is_given_no_gated_case():
    kernel = KernelInfo("ungated", ["grad", "weight", "topk_ids"])
    assert {case.gated for case in Selection(suites=["smoke"]).cases({"dgrad": kernel})} == {False}
    assert kernel.obstacle(parse_case("dgrad:")) == "the kernel takes no gates"
    assert kernel.obstacle(parse_case("dgrad:gated=0")) is None
    assert "takes no gates" in " ".join(kernel.caveats("dgrad"))


@pytest.mark.parametrize("options", ["", "grad_per_route=1,input_per_route=1", "gated=0,grad_per_route=1"])
def test_the_baseline_does_the_same_work(options):
    """Exact data is exact in bf16 too."""
    case_id = f"dgrad:data=exact,routing=dropped,K=40,{options}"
    assert torch.equal(drawn(case_id).baseline().run().double(), ref.dgrad(**arguments_of(case_id)))


def test_a_bundles_script_takes_rows_per_route():
    target = Target("gfx950", "gfx950", "interpreted", 1 << 30, IEEE)
    manifest = {"kernel": "k:k", "case": "dgrad:input_per_route=1,routing=dropped", "after": []}
    recording = regenerate(TorchDgrad(), {**manifest, "environment": {"target": asdict(target)}}, on_gpu=False)
    calls, tensors = recording.calls, recording.tensors
    dx = ref.dgrad(**arguments_of(manifest["case"])).bfloat16()
    reproduce.compare(dx, calls[0]["allowed"], calls[0]["scale_block"], tensors)
    with pytest.raises(reproduce.Failure, match="elements are wrong"):
        reproduce.compare(dx.roll(1, 0), calls[0]["allowed"], calls[0]["scale_block"], tensors)
