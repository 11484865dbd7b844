"""The references against the outputs of aiter's own functions."""

import math

import numpy as np
import pytest
import torch

import moeverify_references as ref
from moeverify_references.activations import ACTIVATIONS
from moeverify_references.mx import scale_codes

pytestmark = pytest.mark.known_answers

FORMATS = [ref.E2M1, ref.E4M3FN, ref.E4M3FNUZ]


@pytest.fixture
def load(aiter_data):
    def load(name):
        with np.load(aiter_data / "known-answers" / f"{name}.npz", allow_pickle=False) as arrays:
            return {key: torch.from_numpy(arrays[key]) for key in arrays.files}

    return load


def cases(arrays, prefix, suffix):
    found = [key.removesuffix(suffix) for key in arrays if key.startswith(prefix) and key.endswith(suffix)]
    assert found
    return found


def assert_within_fp32(actual, expected, name):
    rounding = 2.0**-8 * expected.abs() if "bf16" in name else 0
    assert ((actual - expected).abs() <= 5e-6 * expected.abs().max() + rounding).all(), name


def mx_operands(arrays, weight):
    a = arrays["a_codes"].view(torch.float8_e4m3fn)
    return a, arrays["a_scale"], arrays[f"{weight}_codes"], arrays[f"{weight}_scale"]


def test_decoding(load):
    mx = load("mx")
    codes = mx["decode.codes"]
    np.testing.assert_array_equal(ref.decode(codes, ref.E4M3FN), mx["decode.e4m3fn"])
    np.testing.assert_array_equal(ref.decode(codes, ref.E4M3FNUZ), mx["decode.e4m3fnuz"])
    np.testing.assert_array_equal(ref.decode_e8m0(codes), mx["decode.e8m0"])
    ones = torch.full((len(codes) // 16,), 127, dtype=torch.uint8)
    np.testing.assert_array_equal(ref.dequantize(codes, ones, ref.E2M1), mx["decode.e2m1_packed"])


@pytest.mark.parametrize("rule", [rule for rule in ref.ScaleRule if rule is not ref.ScaleRule.FLOOR])
@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: fmt.name)
def test_scales_and_quantisation(load, fmt, rule):
    mx = load("mx")
    np.testing.assert_array_equal(scale_codes(mx["scale.amax"], fmt, rule), mx[f"scale.{fmt.name}.{rule.value}"])
    key = f"quant.{fmt.name}.{rule.value}"
    codes, scales = ref.quantize(mx[f"quant.{fmt.name}.x"], fmt, rule)
    defined = ~mx.get(f"{key}.overflow", torch.zeros_like(codes)).bool()
    np.testing.assert_array_equal(scales, mx[f"{key}.scale"])
    np.testing.assert_array_equal(codes[defined], mx[f"{key}.codes"][defined])
    np.testing.assert_array_equal(ref.dequantize(mx[f"{key}.codes"], scales, fmt).float(), mx[f"{key}.dequant"])


def test_the_aligned_layout(load):
    routing = load("routing")
    for case in cases(routing, "align.", ".topk_ids"):
        sizes = [int(routing[f"{case}.{name}"]) for name in ("num_experts", "block_size")]
        actual = ref.align_routes(routing[f"{case}.topk_ids"], *sizes)
        for array, name in zip(actual, ("sorted_token_ids", "expert_ids", "num_tokens_post_pad"), strict=True):
            assert torch.equal(array, routing[f"{case}.{name}"]), (case, name)


def test_the_sorted_layout(load):
    routing = load("routing")
    for case in cases(routing, "sorting.", ".topk_ids"):
        given = {key.removeprefix(f"{case}."): value for key, value in routing.items()}
        actual = ref.sort_routes(
            given["topk_ids"],
            given["topk_weights"],
            int(given["num_experts"]),
            int(given["block_size"]),
            given["expert_mask"],
            int(given["num_local_tokens"]),
        )
        for name, array in actual._asdict().items():
            assert torch.equal(array, given[name]), (case, name)


def test_stage1(load):
    arrays = load("stage1")
    for case in cases(arrays, "", ".params"):
        activation, bias, doweight, *numbers = arrays[f"{case}.params"].tolist()
        names = ("swiglu_limit", "situ_beta", "situ_linear_beta")
        actual = ref.stage1(
            *mx_operands(arrays, "w1"),
            arrays["topk_ids"],
            arrays["topk_weights"],
            activation=ACTIVATIONS[int(activation)],
            bias=arrays["bias"] if bias else None,
            doweight=bool(doweight),
            **{name: number for name, number in zip(names, numbers, strict=True) if not math.isnan(number)},
        )
        assert_within_fp32(actual, arrays[f"{case}.out"], case)


@pytest.mark.parametrize(("source", "key"), [("silu.bias0.doweight0", "from_f32"), ("silu.bf16", "from_bf16")])
def test_stage1_requantisation(load, source, key):
    arrays = load("stage1")
    codes, scales = ref.quantize(arrays[f"{source}.out"], ref.E4M3FN)
    assert torch.equal(codes.flatten(), arrays[f"requant.{key}.codes"].flatten())
    assert torch.equal(scales.flatten(), arrays[f"requant.{key}.scale"].flatten())


def test_stage2(load):
    arrays = load("stage2")
    operands, ids, gates = mx_operands(arrays, "w2"), arrays["topk_ids"], arrays["topk_weights"]
    for case in cases(arrays, "bias", ".out"):
        bias = arrays["bias"] if "bias1" in case else None
        actual = ref.stage2(*operands, ids, gates, bias, "doweight1" in case)
        assert_within_fp32(actual, arrays[f"{case}.out"], case)
    assert_within_fp32(ref.stage2(*operands, ids, gates), arrays["bf16.out"], "bf16")
    dropped = ref.stage2(*operands, arrays["dropped.topk_ids"], gates, arrays["bias"])
    assert_within_fp32(dropped, arrays["dropped.out"], "dropped")
    for slot in range(ids.shape[1]):
        alone = torch.where(torch.arange(ids.shape[1]) == slot, ids, -1)
        assert_within_fp32(ref.stage2(*operands, alone, gates), arrays["per_route.out"][:, slot], "per_route")
