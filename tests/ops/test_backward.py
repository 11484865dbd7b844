"""A layer's backward pass: its reference, its bounds, and which result is blamed."""

import inspect
from dataclasses import replace

import pytest
import torch

import moeverify
import moeverify_references as ref
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem

RESULTS = ("out", "dx", "dw1", "dw2", "dgates")


def given(case_id, reference=ref.backward):
    problem = draw_problem(parse_case(case_id), torch.device("cpu"), torch.float8_e4m3fn)
    found = {**problem.arguments(), "topk_ids": problem.routes.topk_ids, "topk_weights": problem.routes.topk_weights}
    return {name: found[name] for name in inspect.signature(reference).parameters if name in found}


def stored(results):
    return [*(result.bfloat16() for result in results[:4]), results[4].float()]


@pytest.mark.parametrize("activation", ["silu,swiglu_limit=1.5", "gelu", "swiglu", "gelu_tanh", "relu2"])
def test_the_reference_is_what_autograd_gives(activation):
    arguments = given(f"backward:T=9,D=8,I=5,routing=dropped,activation={activation}")
    x, w1, w2, gates = (arguments[name].double().requires_grad_() for name in ("x", "w1", "w2", "topk_weights"))
    ids, activate = arguments["topk_ids"].long(), ref.Activation(arguments["activation"], arguments["swiglu_limit"])
    h = activate(*torch.einsum("td,tsod->tso", x, w1[ids]).chunk(2, 2))
    out = torch.einsum("tsi,tsdi,ts->td", h, w2[ids], gates * (ids >= 0))
    wanted = out, *torch.autograd.grad(out, (x, w1, w2, gates), arguments["grad"].double())
    torch.testing.assert_close(ref.backward(**arguments), wanted, rtol=1e-10, atol=1e-10)


@pytest.fixture
def without_causes(monkeypatch):
    """To try each of them costs as much as the verdict."""
    monkeypatch.setattr("moeverify.explain.explain._hypotheses", lambda *_: ())


@pytest.mark.parametrize("sizes", ["T=64,D=256,I=128", pytest.param("T=16,D=2048,I=768", marks=pytest.mark.long)])
def test_any_result_that_is_two_percent_low_is_blamed_alone(sizes, without_causes):
    arguments = given(f"backward:E=4,top_k=4,{sizes}")
    results = ref.backward(**arguments)
    assert moeverify.verify(stored(results), **arguments)
    for low, name in enumerate(RESULTS):
        spoilt = [result * (0.98 if index == low else 1) for index, result in enumerate(results)]
        assert f"wrong: {name}; right: " in moeverify.verify(stored(spoilt), **arguments).message


@pytest.mark.parametrize("sizes", ["T=32,D=1024,I=512", pytest.param("T=16,D=7168,I=512", marks=pytest.mark.long)])
def test_so_is_the_output_of_a_quantised_layer(sizes, without_causes):
    arguments = given(f"moe:E=6,top_k=6,{sizes}", ref.moe)
    out = ref.moe(**arguments)
    assert [bool(moeverify.verify((out * gain).bfloat16(), **arguments)) for gain in (1, 0.98)] == [True, False]


@pytest.mark.parametrize("name", RESULTS[1:])
def test_what_only_dropped_routes_reach_must_be_exactly_zero(name):
    arguments = given("backward:T=3,E=8,routing=dropped,seed=4")
    arguments["topk_ids"][0] = -1
    results = dict(zip(RESULTS, stored(ref.backward(**arguments)), strict=True))
    idle = next(expert for expert in range(8) if expert not in arguments["topk_ids"])
    results[name][idle if name.startswith("dw") else 0].view(-1)[0] = 1e-30
    assert moeverify.verify(list(results.values()), **arguments).message.startswith(f"{name} is at fault")


def test_gate_and_up_may_alternate():
    arguments = given("backward:")
    out, dx, dw1, *others = stored(ref.backward(**arguments))
    rows = torch.arange(128).view(2, 64).T.flatten()
    returned, arguments["w1"] = (out, dx, dw1[:, rows], *others), arguments["w1"][:, rows]
    assert moeverify.verify(returned, gate_and_up="alternating", **arguments)
    assert 'gate_and_up="alternating"' in moeverify.verify(returned, **arguments).message


def test_a_backward_pass_meets_hostile_memory_and_a_strided_gradient(check, checker, subject):
    assert check("training:leaves_idle_weights_unwritten", "backward:routing=empty,E=8").cause is not None
    kernel = checker.describe(subject("training:takes_grad_for_contiguous"))
    (case,) = kernel.fitted([parse_case("backward:layout=transposed,strided=grad")])
    statuses = [
        checker.check(kernel, each).status for each in (replace(case, layout="contiguous", strided="all"), case)
    ]
    assert statuses == ["passed", "mismatch"]


def test_weight_gradients_may_be_summed_in_their_dtype_only_if_that_is_declared():
    arguments = given("backward:T=2048,E=1,top_k=1,D=16,I=16")
    results = stored(ref.backward(**arguments))
    results[2].zero_()
    for rows in torch.arange(2048).split(16):
        some = {name: arguments[name][rows] for name in ("x", "grad", "topk_ids", "topk_weights")}
        results[2] += ref.backward(**arguments | some)[2].bfloat16()
    assert 'accumulate="output"' in moeverify.verify(results, **arguments).message
    assert moeverify.verify(results, accumulate="output", **arguments)
