"""Sound kernels in PyTorch."""

import math
from functools import reduce

import torch
from torch import Tensor

import moeverify
from moeverify_suites.specimens.bases.groups import groups_of_aligned, unpacked
from moeverify_suites.specimens.bases.torch_stage1 import TorchStage1
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2
from moeverify_suites.specimens.bases.torch_wgrad import TorchWgrad, gated_in_fp32, product_in_fp32

_ANY_IDS = ["large_ids", "duplicate_ids"]


def _thirds_last_first(left: Tensor, right: Tensor) -> Tensor:
    """Split-K over the rows of both, with fp32 partial sums."""
    parts = zip(left.flip(0).chunk(3), right.flip(0).chunk(3), strict=True)
    return reduce(torch.add, (product_in_fp32(*part) for part in parts))


def _exp2_sigmoid(x: Tensor) -> Tensor:
    return (1 + torch.exp2(x * -math.log2(math.e))).reciprocal()


wgrad_gates_in_fp32 = moeverify.kernel(accepts=[*_ANY_IDS, "nan_under_zero_gate"])(TorchWgrad(skips_zero_gates=True))
wgrad_rounds_gate_and_splits_k = TorchWgrad(
    gate=lambda rows, gates: rows * gates.to(rows.dtype), product=_thirds_last_first
)


def wgrad_gates_input_from_packed_ids(
    grad: Tensor,
    input: Tensor,
    sorted_ids: Tensor,
    sorted_weights: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    top_k: int,
    block_size_m: int,
    weight_shape: tuple[int, int, int],
) -> Tensor:
    """Computes the transpose of dW, so the gated operand is `input`, and returns a view."""
    experts, n, k = weight_shape
    ids, gates = unpacked(sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids, block_size_m, top_k)
    kernel = TorchWgrad(gate=lambda rows, gates: gated_in_fp32(rows, gates).to(rows.dtype))
    return kernel(input, grad, ids, gates, (experts, k, n)).transpose(1, 2)


stage1_library_functions = moeverify.kernel(accepts=[*_ANY_IDS, "scale_extremes"])(TorchStage1())
stage1_bf16_before_mxfp8 = TorchStage1(
    product=lambda a, w: _thirds_last_first(a.T, w.T),
    sigmoid=_exp2_sigmoid,
    tanh=lambda x: 2 * _exp2_sigmoid(2 * x) - 1,
    before_mx=lambda h: h.bfloat16().float(),
)


def stage1_bf16_from_aligned_ids(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    topk_weights: Tensor,
    block_size_m: int,
    activation: str = "silu",
    doweight: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    layout = (sorted_token_ids, expert_ids, num_tokens_post_padded)
    kernel = TorchStage1(
        groups=lambda routes, experts: groups_of_aligned(*layout, block_size_m, routes.numel(), experts)
    )
    # With these groups, only the shape of the ids is read.
    return kernel(a, a_scale, w, w_scale, topk_weights, topk_weights, activation, doweight=doweight, requantize=False)


stage2_routes_in_fp32 = moeverify.kernel(accepts=[*_ANY_IDS, "nan_under_zero_gate", "scale_extremes"])(
    TorchStage2(skips_zero_gates=True)
)
stage2_routes_in_bf16_with_split_k = TorchStage2(
    product=lambda a, w: _thirds_last_first(a.T, w.T),
    route=lambda products, gates, bias: (products * gates + bias * gates).bfloat16(),
)
stage2_declares_bf16_sums = moeverify.kernel(accumulate="output")(TorchStage2(sum_dtype=torch.bfloat16))


def stage2_refuses_strided_and_ragged(
    a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    if not all(operand.is_contiguous() for operand in (a, a_scale, w, w_scale)):
        raise NotImplementedError("operands must be contiguous")
    if a.shape[-1] % 128 or w.shape[1] % 64:
        raise NotImplementedError("I must be a multiple of 128, and D of 64")
    return TorchStage2()(a, a_scale, w, w_scale, topk_ids, topk_weights)
