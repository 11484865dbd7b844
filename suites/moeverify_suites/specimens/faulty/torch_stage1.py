"""PyTorch stage 1 kernels with faulty scales, activations or requantisation."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from moeverify_references import E4M3FN, E4M3FNUZ, ScaleRule, encode
from moeverify_references.formats import E8M0_BIAS, FloatFormat
from moeverify_references.mx import scale_codes
from moeverify_suites.specimens.bases.roundings import ties_away, toward_zero
from moeverify_suites.specimens.bases.torch_products import decoded
from moeverify_suites.specimens.bases.torch_stage1 import TorchStage1


def _tanh_cdf(x: Tensor) -> Tensor:
    return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _nan_for_zero_blocks(amax: Tensor, fmt: FloatFormat) -> Tensor:
    """What the logarithm of zero turns into."""
    return scale_codes(amax.masked_fill(amax == 0, math.inf), fmt)


def _without_subnormals(values: Tensor, fmt: FloatFormat) -> Tensor:
    return encode(values * (values.abs() >= fmt.least_normal), fmt)


stage1_ignores_activation_scales = TorchStage1(
    decode_a=lambda codes, scales, fmt: decoded(codes, torch.full_like(scales, E8M0_BIAS), fmt)
)
stage1_shares_scales_between_row_pairs = TorchStage1(
    decode_w=lambda codes, scales, fmt: decoded(codes, scales[::2].repeat_interleave(2, dim=0), fmt)
)

stage1_interleaves_gate_and_up = TorchStage1(gate_and_up=lambda z: (z[:, 0::2], z[:, 1::2]))
stage1_gates_the_bias = TorchStage1(preactivation=lambda products, gates, bias: (products + bias) * gates)
stage1_rounds_preactivation_to_bf16 = TorchStage1(
    preactivation=lambda products, gates, bias: (products * gates + bias).bfloat16().float()
)
stage1_ignores_limit = TorchStage1(settings=lambda activation: replace(activation, swiglu_limit=None))
stage1_ignores_linear_beta = TorchStage1(settings=lambda activation: replace(activation, situ_linear_beta=25.0))
stage1_clamps_gate_from_below = TorchStage1(clamp_gate=lambda g, limit: g.clamp(-limit, limit))
stage1_approximates_gelu_by_tanh = TorchStage1(normal_cdf=_tanh_cdf)
stage1_shortens_swiglu_alpha = TorchStage1(swiglu_alpha=1.7)
stage1_overflows_in_sigmoid = TorchStage1(sigmoid=lambda x: x.exp() / (1 + x.exp()))
stage1_rounds_sigmoid_to_fp16 = TorchStage1(sigmoid=lambda x: x.sigmoid().half().float())

stage1_rounds_scales_down = TorchStage1(scale_rule=lambda amax, fmt: scale_codes(amax, fmt, ScaleRule.ROUND_DOWN))
stage1_rounds_scales_to_even = TorchStage1(scale_rule=lambda amax, fmt: scale_codes(amax, fmt, ScaleRule.EVEN))
stage1_scales_fn_to_240 = TorchStage1(scale_rule=lambda amax, fmt: scale_codes(amax, E4M3FNUZ))
stage1_scales_fnuz_to_224 = TorchStage1(
    scale_rule=lambda amax, fmt: scale_codes(amax, fmt if fmt == E4M3FN else replace(fmt, largest=224.0))
)
stage1_floors_block_maximum = TorchStage1(block_maximum=lambda blocks: blocks.abs().amax(-1).clamp(min=1e-10))
stage1_gives_zero_blocks_nan_scale = TorchStage1(scale_rule=_nan_for_zero_blocks)
stage1_writes_negative_zero_in_fnuz = TorchStage1(
    encode=lambda values, fmt: encode(values, fmt) | (values.signbit().byte() << 7)
)
stage1_rounds_fp8_ties_away = TorchStage1(encode=lambda values, fmt: encode(ties_away(values, fmt), fmt))
stage1_truncates_to_fp8 = TorchStage1(encode=lambda values, fmt: encode(toward_zero(values, fmt), fmt))
stage1_flushes_fp8_subnormals = TorchStage1(encode=_without_subnormals)
