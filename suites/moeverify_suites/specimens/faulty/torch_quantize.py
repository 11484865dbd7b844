"""PyTorch quantisers with faulty scales or rounding."""

from dataclasses import replace

import torch
from torch import Tensor

from moeverify_references import E2M1, encode
from moeverify_references.formats import FloatFormat
from moeverify_suites.specimens.bases.roundings import ties_away
from moeverify_suites.specimens.bases.torch_quantize import TorchQuantize, by_casting, by_frexp


def _with_the_sign_bit_copied(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    return by_casting(scaled.abs(), dtype) | scaled.signbit().byte() << 7


def _for_240(amax: Tensor, fmt: FloatFormat, rule: str) -> Tensor:
    return by_frexp(amax, fmt if fmt == E2M1 else replace(fmt, largest=240.0), rule)


def _stepping_at_the_largest_value(amax: Tensor, fmt: FloatFormat, rule: str) -> Tensor:
    is_at_the_step = torch.frexp(amax / fmt.largest).mantissa == 0.5
    return by_frexp(amax, fmt, rule) + (is_at_the_step & (rule == "round_up"))


quantize_rounds_fp4_ties_away = TorchQuantize(to_fp4=lambda scaled: encode(ties_away(scaled, E2M1), E2M1))
quantize_takes_maximum_in_bf16 = TorchQuantize(block_maximum=lambda blocks: blocks.bfloat16().abs().amax(-1).float())
quantize_floors_the_maximum = TorchQuantize(block_maximum=lambda blocks: blocks.abs().amax(-1).clamp(min=1e-10))
quantize_scales_fn_for_240 = TorchQuantize(scale_rule=_for_240)
quantize_writes_negative_zero_in_fnuz = TorchQuantize(to_fp8=_with_the_sign_bit_copied)
quantize_steps_up_at_the_largest_value = TorchQuantize(scale_rule=_stepping_at_the_largest_value)
