"""The commands work on ops that have no routing, no sizes of their own, or several results."""

from dataclasses import replace

import pytest
import torch

import moeverify as library
import moeverify_references as ref
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.records.grouping import groups_of
from moeverify.records.kernel_info import KernelInfo
from moeverify.runner.planning import _inferred_op
from moeverify_suites.scorecard import SPECIMENS


def test_an_id_has_only_the_fields_that_its_op_has():
    assert parse_case("align:").id == "align:T=33,E=4,top_k=2,routing=uniform,seed=0,gen=1"
    assert parse_case("quantize:").id == "quantize:T=33,K=128,dtype=bf16,data=normal,seed=0,gen=1"
    for text in ("quantize:E=4", "align:data=normal", "sort:order=ascending", "moe:sentinel=max"):
        with pytest.raises(UsageError, match=r"unknown \w+ field"):
            parse_case(text)
    with pytest.raises(UsageError, match="at most 127 slots"):
        parse_case("sort:E=200,top_k=128")


@pytest.mark.parametrize(
    ("op", "parameters"),
    [
        ("align", "topk_ids num_experts block_size_m"),
        ("sort", "topk_ids topk_weights num_experts"),
        ("quantize", "x"),
        ("moe", "x w1 w1_scale w2 w2_scale topk_ids topk_weights"),
        ("wgrad", "grad input topk_ids topk_weights"),
        ("dgrad", "grad weight topk_ids topk_weights"),
        ("stage1", "a a_scale w w_scale topk_ids activation"),
        ("router", "logits top_k"),
        ("gate_grad", "grad route_out topk_ids"),
        ("reduce", "route_out topk_weights"),
        ("activation", "z activation"),
        ("moe", "x w1 w2 topk_ids topk_weights out"),
        ("backward", "x w1 w2 grad topk_ids topk_weights"),
    ],
)
def test_a_signature_tells_the_op(op, parameters):
    assert _inferred_op(KernelInfo("kernel", parameters.split(), parameters.split()), ()) == op


def test_a_kernel_is_never_handed_the_layout_that_it_should_make(moeverify, subject):
    done = moeverify("list", "--op", "align", "--kernel", subject("steps:align_into_buffers"))
    assert done.returncode == 2
    assert "takes `sorted_token_ids`, which is not an argument of align" in done.stderr


@pytest.mark.parametrize(
    ("name", "start", "smallest"),
    [
        ("align_pads_full_blocks", "align:T=128,E=9,routing=hot", {"T": 64, "E": 1}),
        ("quantize_rounds_fp4_ties_away", "quantize:K=160,mx_format=mxfp4,layout=odd", {"K": 32}),
        ("moe_adds_bias_outside_gate", "moe:bias2=1,activation=gelu", {"T": 1, "D": 32, "I": 32, "bias2": True}),
        ("router_biases_its_gates", "router:E=160,bias=1,scoring=sigmoid,num_groups=4", {"T": 1, "E": 1, "bias": True}),
        ("layer_omits_the_sigmoids_derivative", "backward:activation=gelu,layout=odd", {"T": 1, "E": 1}),
    ],
)
def test_a_failure_shrinks(moeverify, name, start, smallest):
    done = moeverify("shrink", start, "--kernel", SPECIMENS[name].spec)
    case = parse_case(done.stdout.splitlines()[-1])
    assert {field: getattr(case, field) for field in smallest} == smallest
    assert case.layout == "contiguous"


def test_failures_are_grouped_by_the_rule_that_they_break(checker):
    kernel = checker.describe(SPECIMENS["sort_places_routes_in_any_order"].spec)
    cases = (parse_case(f"sort:T={tokens},routing=hot") for tokens in (64, 99, 200))
    results = (checker.check(kernel, case) for case in cases)
    (group,) = groups_of([replace(r, explanation=None, message=r.message.split("\ncause")[0]) for r in results])
    assert group.title.endswith("rows of sorted_ids hold the wrong route")


@pytest.mark.parametrize("case", ["moe:T=3", "align:", "backward:T=3"])
def test_the_script_of_a_bundle_passes_a_sound_result_of_several_tensors(moeverify, case):
    assert "Its reproduce.py passes here too" in moeverify("bundle", case).stdout


@pytest.mark.parametrize("name", ["router_biases_its_gates", "layer_takes_dgates_from_gated_routes"])
def test_it_fails_one_in_which_any_is_wrong(moeverify, name):
    done = moeverify("bundle", SPECIMENS[name].witness, "--kernel", SPECIMENS[name].spec)
    assert "Its reproduce.py fails here too" in done.stdout


def test_a_users_own_arrays_are_judged_and_captured(moeverify):
    given = {"topk_ids": torch.tensor([[0, 1], [2, -1]]).int(), "topk_weights": torch.rand(2, 2), "num_experts": 4}
    arrays = ref.sort_routes(*given.values(), 32)
    assert library.verify(arrays, **given)
    assert "do not hold their route's gate" in library.verify((arrays[0], -arrays[1], *arrays[2:]), **given).message
    assert library.verify(ref.align_routes(given["topk_ids"], 4, 64), topk_ids=given["topk_ids"], num_experts=4)

    def quantize(x, mx_format):
        return ref.quantize(x, ref.E2M1, ref.ScaleRule.CEIL)

    library.capture(quantize, moeverify.folder / "call.zip")(torch.arange(256.0).reshape(4, 64), "mxfp4")
    done = moeverify("repro", "call.zip")
    assert (done.returncode, "scales follow ceil, not round_up" in done.stdout) == (1, True)
