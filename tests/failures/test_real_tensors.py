import pytest
import torch

import moeverify
from moeverify_references import E2M1, E4M3FN, align_routes, quantize, sort_routes, stage1, stage2, wgrad

T, E, TOP_K = 40, 5, 2


@pytest.fixture
def routing():
    torch.manual_seed(0)
    gates, ids = torch.randn(T, E).softmax(1).topk(TOP_K)
    return {"topk_ids": ids.int(), "topk_weights": gates}


@pytest.fixture
def operands(routing):
    return {"grad": torch.randn(T, 48).bfloat16(), "input": torch.randn(T, 80).bfloat16(), "weight_shape": (E, 48, 80)}


def gradient(grad, input, weight_shape, topk_ids, topk_weights):
    return wgrad(grad, input, topk_ids, weight_shape[0], topk_weights).bfloat16()


def aligned(routing, block):
    names = ("sorted_token_ids", "expert_ids", "num_tokens_post_padded")
    return dict(zip(names, align_routes(routing["topk_ids"], E, block), strict=True))


def test_held_tensors_get_the_verdict_and_the_cause(operands, routing):
    assert moeverify.verify(gradient(**operands, **routing), **operands, **routing)
    twice = gradient(**operands, topk_ids=routing["topk_ids"], topk_weights=routing["topk_weights"] ** 2)
    verdict = moeverify.verify(twice, **operands, **routing)
    assert (bool(verdict), verdict.status, verdict.cause) == (False, "mismatch", "gates applied twice")
    assert "worst elements" in str(verdict)


@pytest.mark.parametrize(("reference", "rows", "outputs"), [(stage1, (T,), 128), (stage2, (T, TOP_K), 24)])
def test_the_stage_is_told_from_the_arguments(routing, reference, rows, outputs):
    a, a_scale = quantize(torch.randn(*rows, 96), E4M3FN)
    w, w_scale = quantize(torch.randn(E, outputs, 96) / 8, E2M1)
    given = {"a": a.view(torch.float8_e4m3fn), "a_scale": a_scale, "w": w, "w_scale": w_scale, **routing}
    assert moeverify.verify(reference(**given).bfloat16(), **given)
    swapped = reference(**{**given, "w": w >> 4 | w << 4}).bfloat16()
    assert moeverify.verify(swapped, **given).cause == "swapped nibbles"


@pytest.mark.parametrize(("junk", "words"), [(0, "holds token 0, slot 0"), (-77, "is negative")])
def test_uninitialised_padding_is_the_callers_fault(operands, routing, junk, words):
    arrays = aligned(routing, 32)
    slot = int((arrays["sorted_token_ids"] == T * TOP_K).nonzero()[-1 if junk else 0].clamp(max=31))
    output = gradient(**operands, **routing)
    assert moeverify.verify(output, **operands, **routing, **arrays, block_size_m=32)
    arrays["sorted_token_ids"][slot] = junk
    verdict = moeverify.verify(output, **operands, **routing, **arrays, block_size_m=32)
    assert verdict.status == "invalid"
    assert all(part in verdict.message for part in ("the caller's routing", f"sorted_token_ids[{slot}]", words))


def test_bounds_that_would_pass_zeros_give_no_verdict_unless_zeros_are_right(operands, routing):
    zeros = torch.zeros_like(gradient(**operands, **routing))
    assert moeverify.verify(zeros, **operands, **routing, extra_roundings=1000).status == "invalid"
    assert moeverify.verify(zeros, **{**operands, "grad": 0 * operands["grad"]}, **routing)


def test_the_wrong_block_size_is_named(operands, routing):
    names = ("sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids")
    packed = dict(zip(names, sort_routes(*routing.values(), E, 32), strict=True))
    output = gradient(**operands, **routing)
    assert moeverify.verify(output, **operands, **packed, top_k=TOP_K, block_size_m=32)
    for arrays in (packed, {**aligned(routing, 32), "topk_weights": routing["topk_weights"]}):
        for block in (16, 64):
            verdict = moeverify.verify(output, **operands, **arrays, top_k=TOP_K, block_size_m=block)
            assert f"sorted in blocks of 32, but block_size_m is {block}" in verdict.message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"topk_weight": 1}, "Did you mean 'topk_weights'"),
        ({"input": torch.zeros(T, 80)}, "input has dtype torch.float32"),
        ({"topk_ids": None}, "the routing is missing"),
        ({"weight_shape": (E, 80, 48)}, "weight_shape is"),
    ],
)
def test_arguments_that_pose_no_problem_are_refused(operands, routing, changes, words):
    with pytest.raises(ValueError, match=words):
        moeverify.verify(torch.zeros(1), **{**operands, **routing, **changes})


def test_a_captured_call_is_judged_and_replayed(operands, routing, subject, request):
    command = request.getfixturevalue("moeverify")

    def ungated(grad, input, weight_shape, topk_ids, topk_weights):
        return gradient(grad, input, weight_shape, topk_ids, None)

    path = command.folder / "call.zip"
    wrapped = moeverify.capture(ungated, path, when=2)
    wrapped(**operands, **routing)
    assert not path.exists()
    strided = {**operands, "grad": operands["grad"].T.contiguous().T}
    assert torch.equal(wrapped(**strided, **routing), ungated(**operands, **routing))
    judged = command("repro", path)
    assert (judged.returncode, "cause: gates ignored" in judged.stdout) == (1, True)
    assert command("repro", path, "--kernel", subject("plain:sound")).returncode == 0


def test_capturing_loses_nothing_and_never_stops_the_program(operands, routing, tmp_path):
    def dies(grad, input, weight_shape, topk_ids, topk_weights):
        raise RuntimeError

    (tmp_path / "call.zip").write_text("mine")
    with pytest.raises(RuntimeError):
        moeverify.capture(dies, tmp_path / "call.zip", when=lambda grad: len(grad) == T)(**operands, **routing)
    assert (tmp_path / "call.zip").read_text() == "mine"
    assert (tmp_path / "call-2.zip").stat().st_size
    with pytest.warns(RuntimeWarning, match="could not capture"):
        output = moeverify.capture(gradient, tmp_path / "call.zip" / "below")(**operands, **routing)
    assert output.shape == operands["weight_shape"]
