"""PyTorch stage 2 kernels with faulty decoding, gating or sums."""

import torch
from torch import Tensor

import moeverify
from moeverify_references import decode
from moeverify_references.formats import BF16, FloatFormat
from moeverify_references.mx import in_blocks
from moeverify_suites.specimens.bases.roundings import ties_away, toward_zero
from moeverify_suites.specimens.bases.torch_products import decoded
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2


def _scales_by_shift(codes: Tensor, scales: Tensor, fmt: FloatFormat) -> Tensor:
    factors = (scales.int() << 23).view(torch.float32)
    return (in_blocks(decode(codes, fmt).float()) * factors[..., None]).flatten(-2)


def _subnormals_as_zero(codes: Tensor, scales: Tensor, fmt: FloatFormat) -> Tensor:
    return decoded(codes.masked_fill(decode(codes, fmt).abs() < fmt.least_normal, 0), scales, fmt)


def _top_code_as_nan(codes: Tensor, scales: Tensor, fmt: FloatFormat) -> Tensor:
    return decoded(codes, scales, fmt).masked_fill(codes & 0x7F == 0x7F, torch.nan)


def _scale_rows_padded_to_eight(codes: Tensor, scales: Tensor, fmt: FloatFormat) -> Tensor:
    """Rows of up to four scales take a path of their own, which is right."""
    rows, groups = scales.shape
    pitch = groups if groups <= 4 else -(-groups // 8) * 8
    index = torch.arange(rows * pitch, device=scales.device).reshape(rows, pitch)[:, :groups]
    return decoded(codes, scales.flatten()[index % scales.numel()], fmt)


def _running_sum_in_bf16(a: Tensor, w: Tensor) -> Tensor:
    total = a.new_zeros((len(a), len(w)))
    for a_part, w_part in zip(a.split(1024, dim=1), w.split(1024, dim=1), strict=True):
        total = total.bfloat16() + a_part @ w_part.T
    return total


stage2_decodes_scales_by_shift = moeverify.kernel(accepts=["scale_extremes"])(TorchStage2(decode_a=_scales_by_shift))
stage2_reads_fp8_subnormals_as_zero = TorchStage2(decode_a=_subnormals_as_zero)
stage2_reads_largest_fnuz_as_nan = TorchStage2(decode_a=_top_code_as_nan)
stage2_pads_scale_rows_to_eight = TorchStage2(decode_w=_scale_rows_padded_to_eight)
stage2_ignores_expert_stride = TorchStage2(
    of_expert=lambda tensor, expert: tensor.as_strided(
        tensor.shape, (tensor.shape[1] * tensor.stride(1), *tensor.stride()[1:])
    )[expert]
)

stage2_gates_twice = TorchStage2(route=lambda products, gates, bias: (products + bias) * gates * gates)
stage2_adds_bias_outside_gate = TorchStage2(route=lambda products, gates, bias: products * gates + bias)
stage2_rounds_gate_to_bf16 = TorchStage2(route=lambda products, gates, bias: (products + bias) * gates.bfloat16())
stage2_rounds_bias_to_bf16 = TorchStage2(route=lambda products, gates, bias: (products + bias.bfloat16()) * gates)
stage2_rounds_before_gating = TorchStage2(route=lambda products, gates, bias: (products + bias).bfloat16() * gates)
stage2_stores_routes_in_fp16 = TorchStage2(route=lambda products, gates, bias: ((products + bias) * gates).half())
stage2_truncates_routes = TorchStage2(route=lambda products, gates, bias: toward_zero((products + bias) * gates, BF16))
stage2_rounds_ties_away = TorchStage2(narrow=lambda total: ties_away(total, BF16))

stage2_sums_routes_in_bf16 = TorchStage2(sum_dtype=torch.bfloat16)
stage2_rounds_long_sums_midway = TorchStage2(product=_running_sum_in_bf16)
