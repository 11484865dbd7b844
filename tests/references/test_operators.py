"""The references against naive loops and autograd."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeverify_references import (
    E2M1,
    E4M3FN,
    E4M3FNUZ,
    align_routes,
    dequantize,
    dgrad,
    quantize,
    sort_routes,
    stage1,
    stage2,
    wgrad,
)

# Expert 2 is empty, token 3 is dropped whole, and 9 is no expert.
IDS = torch.tensor([[0, 3], [3, -1], [1, 0], [-1, -1], [9, 1]], dtype=torch.int32)
GATES = torch.tensor([[0.9, 0.1], [-0.5, 0.3], [0.0, 1.7], [0.4, 0.6], [0.2, 0.8]])
EXPERTS = 4
LIVE = [(t, j, e) for t, row in enumerate(IDS.tolist()) for j, e in enumerate(row) if 0 <= e < EXPERTS]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_gradients_are_what_autograd_gives_for_both_products_of_a_layer():
    x, upstream = torch.randn(2, 5, 6, dtype=torch.float64, requires_grad=True)
    w1 = torch.randn(EXPERTS, 8, 6, dtype=torch.float64, requires_grad=True)
    w2 = torch.randn(EXPERTS, 6, 4, dtype=torch.float64, requires_grad=True)
    z = torch.zeros(5, 2, 8, dtype=torch.float64)
    for t, j, e in LIVE:
        z[t, j] = w1[e] @ x[t]
    h = torch.nn.functional.silu(z[..., :4]) * z[..., 4:]
    route_losses = [(w2[e] @ h[t, j]) @ upstream[t] for t, j, e in LIVE]
    loss = sum(GATES[t, j] * part for (t, j, _), part in zip(LIVE, route_losses, strict=True))
    (ungated_dz,) = torch.autograd.grad(sum(route_losses), z, retain_graph=True)
    dw1, dw2, dx, dz, dh = torch.autograd.grad(loss, (w1, w2, x, z, h))

    first = wgrad(ungated_dz.flatten(0, 1), x, IDS, EXPERTS, GATES, grad_per_route=True)
    second = wgrad(upstream, h.detach().flatten(0, 1), IDS, EXPERTS, GATES, input_per_route=True)
    torch.testing.assert_close(first, dw1, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(second, dw2, rtol=1e-12, atol=1e-12)
    assert dw1[0].abs().min() > 0

    for found, wanted in (
        (dgrad(upstream, w2, IDS, GATES, input_per_route=True), dh.flatten(0, 1)),
        (dgrad(dz.flatten(0, 1), w1, IDS, grad_per_route=True), dx),
        (dgrad(ungated_dz.flatten(0, 1), w1, IDS, GATES, grad_per_route=True), dx),
    ):
        torch.testing.assert_close(found, wanted, rtol=1e-12, atol=1e-12)
    assert dx[0].abs().min() > 0


@pytest.mark.parametrize(("gated", "grad_per_route", "input_per_route"), list(itertools.product([0, 1], repeat=3)))
def test_dgrad_equals_a_loop(gated, grad_per_route, input_per_route):
    grad, weight = torch.randn(10 if grad_per_route else 5, 3).double(), torch.randn(EXPERTS, 3, 7).double()
    expected = torch.zeros(10 if input_per_route else 5, 7).double()
    for (t, j, e), n, k in itertools.product(LIVE, range(3), range(7)):
        term = grad[2 * t + j if grad_per_route else t, n] * weight[e, n, k]
        expected[2 * t + j if input_per_route else t, k] += term * (GATES[t, j] if gated else 1)
    found = dgrad(grad, weight, IDS, GATES if gated else None, grad_per_route, input_per_route)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("gated", "grad_per_route", "input_per_route"), list(itertools.product([0, 1], repeat=3)))
def test_wgrad_equals_a_loop(gated, grad_per_route, input_per_route):
    grad = torch.randn(10 if grad_per_route else 5, 3).double()
    x = torch.randn(10 if input_per_route else 5, 7).double()
    expected = torch.zeros(EXPERTS, 3, 7).double()
    for t, j, e in LIVE:
        term = torch.outer(grad[2 * t + j if grad_per_route else t], x[2 * t + j if input_per_route else t])
        expected[e] += term * (GATES[t, j].item() if gated else 1)
    actual = wgrad(grad, x, IDS, EXPERTS, GATES if gated else None, grad_per_route, input_per_route)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


def mx_operands(rows, outputs, fp8):
    fmt, dtype = fp8
    a, a_scale = quantize(torch.randn(*rows, 64), fmt)
    w, w_scale = quantize(torch.randn(EXPERTS, outputs, 64), E2M1)
    return (a.view(dtype), a_scale, w, w_scale), dequantize(a, a_scale, fmt), dequantize(w, w_scale, E2M1)


def scalar_activation(name, g, u, limit):
    def sigmoid(x):
        return 1 / (1 + math.exp(-x))

    if name == "situv2":
        return 4 * math.tanh(g / 4) * sigmoid(g) * 25 * math.tanh(u / 25)
    limit = limit or (7 if name == "swiglu" else math.inf)
    g, u = min(g, limit), max(-limit, min(u, limit))
    return {
        "silu": g * sigmoid(g) * u,
        "gelu": 0.5 * g * (1 + math.erf(g / math.sqrt(2))) * u,
        "swiglu": g * sigmoid(1.702 * g) * (u + 1),
    }[name]


FP8 = [(E4M3FN, torch.float8_e4m3fn), (E4M3FNUZ, torch.float8_e4m3fnuz)]


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("name", ["silu", "gelu", "swiglu", "situv2"])
@pytest.mark.parametrize("limit", [None, 2.5])
def test_stage1_equals_a_loop(fp8, name, limit):
    operands, a, w = mx_operands((5,), 6, fp8)
    bias = torch.randn(EXPERTS, 6)
    expected = torch.zeros(5, 2, 3).double()
    for t, j, e in LIVE:
        z = (GATES[t, j].item() * (w[e] @ a[t]) + bias[e]).tolist()
        for i in range(3):
            expected[t, j, i] = scalar_activation(name, z[i], z[3 + i], limit)
    actual = stage1(*operands, IDS, GATES, name, limit, bias=bias, doweight=True)
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("doweight", [False, True])
@pytest.mark.parametrize("pad", [0, 32])
def test_stage2_equals_a_loop(fp8, doweight, pad):
    operands, a, w = mx_operands((5, 2), 3, fp8)
    bias = torch.randn(EXPERTS, 3)
    expected = torch.zeros(5, 3).double()
    for t, j, e in LIVE:
        route = w[e, :, : 64 - pad] @ a[t, j, : 64 - pad] + bias[e]
        expected[t] += route * (GATES[t, j].item() if doweight else 1)
    actual = stage2(*operands, IDS, GATES, bias, doweight, pad)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.permutations([-1, -1, 0, 1, 2, 3, 4]), max_size=12), st.integers(1, 5), st.integers(1, 6))
def test_both_layouts_equal_a_loop(choices, top_k, block):
    ids = torch.tensor([row[:top_k] for row in choices], dtype=torch.int32).reshape(-1, top_k)
    tokens = len(ids)
    gates = torch.arange(1.0, ids.numel() + 1).reshape(ids.shape)
    rows, experts = [], []
    for e in range(5):
        group = [(t, j) for t in range(tokens) for j in range(top_k) if ids[t, j] == e]
        group += [None] * (-len(group) % block)
        rows += group
        experts += [e] * (len(group) // block)

    aligned = align_routes(ids, 5, block)
    spare = [None] * (ids.numel() + 5 * (block - 1) - len(rows))
    assert aligned.sorted_token_ids.tolist() == [r[0] * top_k + r[1] if r else ids.numel() for r in rows + spare]
    assert aligned.expert_ids.tolist()[: len(experts)] == experts
    assert aligned.num_tokens_post_padded.tolist() == [len(rows)]

    packed = sort_routes(ids, gates, 5, block)
    sentinel = top_k << 24 | tokens
    assert packed.sorted_ids.tolist()[: len(rows)] == [r[1] << 24 | r[0] if r else sentinel for r in rows]
    assert packed.sorted_weights.tolist()[: len(rows)] == [gates[r].item() if r else 0 for r in rows]
    assert packed.sorted_expert_ids.tolist()[: len(experts)] == experts
    assert packed.num_valid_ids.tolist() == [len(rows), tokens]
