"""PyTorch wgrad kernels with faulty addressing or arithmetic."""

import torch
from torch import Tensor

import moeverify
from moeverify_references.formats import BF16, FORMAT_OF_DTYPE
from moeverify_suites.specimens.bases.roundings import ties_away, toward_zero
from moeverify_suites.specimens.bases.torch_wgrad import TorchWgrad, gated_in_fp32, product_in_fp32


def _as_if_rows_were_dense(operand: Tensor, rows: Tensor) -> Tensor:
    if operand.stride(1) == 1:
        operand = operand.as_strided(operand.shape, (operand.shape[1], 1))
    return operand[rows]


def _as_if_there_were_no_offset(operand: Tensor, rows: Tensor) -> Tensor:
    return operand.as_strided(operand.shape, operand.stride(), 0)[rows]


def _gated_and_truncated(rows: Tensor, gates: Tensor) -> Tensor:
    return toward_zero(gated_in_fp32(rows, gates), FORMAT_OF_DTYPE[rows.dtype])


def _truncated_twice(rows: Tensor, gates: Tensor) -> Tensor:
    return _gated_and_truncated(rows, toward_zero(gates, FORMAT_OF_DTYPE[rows.dtype]).float())


def _with_narrow_partials(gated: Tensor, input: Tensor) -> Tensor:
    partials = [
        product_in_fp32(*parts).to(input.dtype) for parts in zip(gated.split(256), input.split(256), strict=True)
    ]
    return torch.stack(partials).sum(0, dtype=torch.float32)


def _fp32_through_bf16(operand: Tensor, rows: Tensor) -> Tensor:
    return operand[rows].bfloat16() if operand.dtype == torch.float32 else operand[rows]


def _rounded_twice(total: Tensor, dtype: torch.dtype) -> Tensor:
    """First to fp16's precision, though with no limit on the range."""
    mantissa, exponent = total.frexp()
    return (torch.ldexp(mantissa.half().float(), exponent) if dtype == torch.bfloat16 else total).to(dtype)


wgrad_ignores_row_stride = TorchWgrad(gather=_as_if_rows_were_dense)
wgrad_ignores_storage_offset = TorchWgrad(gather=_as_if_there_were_no_offset)
wgrad_ignores_gate_strides = TorchWgrad(flat_gates=lambda gates: gates.as_strided((gates.numel(),), (1,)))

wgrad_ignores_gates = TorchWgrad(gate=lambda rows, gates: rows)
wgrad_uses_first_gate_of_token = TorchWgrad(flat_gates=lambda gates: gates[:, :1].expand_as(gates).flatten())
wgrad_drops_negative_gates = TorchWgrad(flat_gates=lambda gates: gates.flatten().clamp(min=0))
wgrad_gains_one_percent = TorchWgrad(narrow=lambda total, dtype: (1.01 * total).to(dtype))
wgrad_multiplies_nan_by_zero_gate = moeverify.kernel(accepts=["nan_under_zero_gate"])(TorchWgrad())

wgrad_truncates_output = TorchWgrad(narrow=lambda total, dtype: toward_zero(total, FORMAT_OF_DTYPE[dtype]))
wgrad_rounds_ties_away = TorchWgrad(narrow=lambda total, dtype: ties_away(total, FORMAT_OF_DTYPE[dtype]))
wgrad_rounds_output_twice = TorchWgrad(narrow=_rounded_twice)
wgrad_truncates_gated_operand = TorchWgrad(gate=_gated_and_truncated)
wgrad_truncates_gate_and_gated_operand = TorchWgrad(gate=_truncated_twice)
wgrad_cuts_every_gate_to_bf16 = TorchWgrad(flat_gates=lambda gates: toward_zero(gates.flatten(), BF16).float())
wgrad_multiplies_fp32_in_bf16 = TorchWgrad(gather=_fp32_through_bf16)
wgrad_rounds_split_k_partials = TorchWgrad(product=_with_narrow_partials)
