"""Faulty PyTorch kernels in the operand formats that a kernel may declare."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import moeverify
from moeverify_references.formats import pack_nibbles, unpack_nibbles
from moeverify_suites.specimens.bases.torch_formats import Stored, TorchGemm, TorchQuantizer, with_changed

_FP8_BLOCKS = ("fp8.1x128", "fp8.128x128")
_INT4 = ("fp16", "uint4.1x32.zp")


def _gemm(formats: tuple[str, str], **faults: Callable[..., Any]) -> TorchGemm:
    return moeverify.kernel("gemm", operand_formats=[formats])(TorchGemm(**faults))


def _quantizer(result: str, **faults: Callable[..., Any]) -> TorchQuantizer:
    return moeverify.kernel("quantize", operand_formats=[("bf16", result)])(TorchQuantizer(**faults))


def _with_the_first_global_scale(weights: Stored, expert: int) -> Stored:
    return replace(weights.of_expert(expert), global_scale=weights.of_expert(0).global_scale)


def _with_a_ragged_block_unscaled(a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    whole = a.shape[1] // 128 * 128
    if 0 < whole < a.shape[1]:
        w_scales = torch.cat((w_scales[:, :whole], w_scales[:, whole - 1 : whole].expand_as(w[:, whole:])), 1)
    return (a * a_scales) @ (w * w_scales).T


def _summed_in_16_bits(a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    return (a.double() @ w.double().T).long().short() * a_scales[:, :1] * w_scales[:, 0]


gemm_rounds_block_scales_to_bf16 = _gemm(_FP8_BLOCKS, read_w=with_changed(scale=lambda scale: scale.bfloat16()))
gemm_keeps_the_first_row_of_scales = _gemm(
    _FP8_BLOCKS, read_w=with_changed(scale=lambda scale: scale[:1].expand_as(scale))
)
gemm_reuses_a_scale_for_a_ragged_block = _gemm(_FP8_BLOCKS, product=_with_a_ragged_block_unscaled)
gemm_shares_the_first_experts_scale = _gemm(
    ("fp8.tensor", "fp8.tensor"), read_w=lambda w, expert: replace(w.of_expert(expert), scale=w.of_expert(0).scale)
)
gemm_reads_e5m2_as_e4m3 = _gemm(
    ("e5m2.row", "fp8.row"), read_a=lambda a: replace(a, values=a.values.view(torch.float8_e4m3fn))
)
gemm_reads_int8_as_unsigned = _gemm(("int8.row", "int8.row"), read_w=with_changed(values=lambda w: w.view(torch.uint8)))
gemm_clamps_int8_to_127 = _gemm(("bf16", "int8.row"), read_w=with_changed(values=lambda w: w.clamp(min=-127)))
gemm_sums_int8_in_16_bits = _gemm(("int8.row", "int8.row"), product=_summed_in_16_bits)
gemm_swaps_uint4_nibbles = _gemm(
    _INT4,
    read_w=with_changed(values=lambda w: pack_nibbles(unpack_nibbles(w).unflatten(1, (-1, 2)).flip(2).flatten(1))),
)
gemm_adds_one_to_zero_points = _gemm(_INT4, read_w=with_changed(zero=lambda zero: zero.int() + 1))
gemm_ignores_zero_points = _gemm(("bf16", "uint8.1x64.zp"), read_w=with_changed(zero=lambda zero: zero * 0 + 128))
gemm_shares_the_first_global_scale = _gemm(("bf16", "nvfp4"), read_w=_with_the_first_global_scale)
gemm_drops_the_activations_global_scale = _gemm(("nvfp4", "nvfp4"), read_a=lambda a: replace(a, global_scale=None))
gemm_shifts_mxfp4_activation_scales = _gemm(
    ("mxfp4", "mxfp8"), read_a=lambda a: replace(a, scale=None if a.scale is None else a.scale.roll(1, 1))
)
gemm_rounds_fp32_to_bf16 = _gemm(
    ("fp32", "fp32"), product=lambda a, a_scales, w, w_scales: a.bfloat16().float() @ w.bfloat16().float().T
)
gemm_adds_bias_after_the_gate = _gemm(("bf16", "bf16"), epilogue=lambda products, gates, bias: products * gates + bias)

gemm_rounds_weights_against_its_promise = moeverify.kernel(
    "gemm", operand_formats=[("bf16", "uint4.1x32")], promises=["one_rounding"]
)(TorchGemm(product=lambda a, a_scales, w, w_scales: a @ (w * w_scales).bfloat16().float().T))


@moeverify.kernel("gemm", out_holds="addend")
def gemm_overwrites_its_addend(a: Tensor, w: Tensor, topk_ids: Tensor, out: Tensor) -> None:
    out.copy_(TorchGemm().by_route(Stored("bf16", a), Stored("bf16", w), topk_ids))


@moeverify.kernel("gemm")
def gemm_takes_ends_as_inclusive(a: Tensor, w: Tensor, group_ends: Tensor) -> Tensor:
    experts = torch.searchsorted(group_ends, torch.arange(len(a), device=a.device))
    return TorchGemm().by_route(Stored("bf16", a), Stored("bf16", w), experts[:, None])[:, 0].bfloat16()


@moeverify.kernel("gemm")
def gemm_takes_the_expert_map_as_a_mask(a: Tensor, w: Tensor, topk_ids: Tensor, expert_map: Tensor) -> Tensor:
    ids = torch.where(expert_map[topk_ids] >= 0, topk_ids % len(w), -1)
    return TorchGemm().by_route(Stored("bf16", a), Stored("bf16", w), ids).bfloat16()


quantize_scales_int8_for_128 = _quantizer("int8.row", scale=lambda amax, largest: amax / 128)
quantize_truncates_to_int8 = _quantizer("int8.1x64", to_integer=torch.trunc)
quantize_rounds_its_scale_to_bf16 = _quantizer(
    "fp8.1x128", scale=lambda amax, largest: (amax / largest).bfloat16().float()
)
quantize_floors_a_maximum_unasked = _quantizer("fp8.row", scale=lambda amax, largest: amax.clamp(min=1e-4) / largest)
