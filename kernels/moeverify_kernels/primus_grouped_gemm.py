"""Adapters for Primus-Turbo's Triton grouped GEMM, whose files are imported alone at the first call.

Its forward kernels serve for dgrad too, on weights that were quantised the other way round. Its "variable K" is wgrad.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import compute_units, declared, require_unit_stride
from moeverify_kernels.alone import import_alone

_declared = partial(declared, index_dtype="int64")
_BF16 = [("bf16", "bf16")]
# Its FP8 kernels tell the compiler that a sum takes at least two whole steps of 128.
_TWO_STEPS = [256, 384, 416]
# Its quantisers pad each group to this.
_PADDED = {"block_size_m": 128}


@_declared("gemm", operand_formats=_BF16)
def forward(a: Tensor, w: Tensor, group_starts: Tensor) -> Tensor:
    return _launcher("")(a, w, group_starts, trans_b=True)


@_declared("gemm", operand_formats=_BF16)
def forward_stealing_work(a: Tensor, w: Tensor, group_starts: Tensor) -> Tensor:
    return _launcher("")(a, w, group_starts, trans_b=True, work_steal=True)


@_declared("dgrad", operand_formats=_BF16)
def dgrad(grad: Tensor, weight: Tensor, group_starts: Tensor) -> Tensor:
    return _launcher("")(grad, weight, group_starts)


@_declared("wgrad", operand_formats=_BF16, out_holds="addend", out_dtype="fp32")
def wgrad(grad: Tensor, input: Tensor, group_starts: Tensor, out: Tensor) -> None:
    _launcher("variable_k_")(grad, input, group_starts, beta=1.0, out=out)


@_declared("wgrad", operand_formats=[("e5m2.tensor", "fp8.tensor")])
def fp8_tensor_wgrad(
    grad: Tensor, grad_scale: Tensor, input: Tensor, input_scale: Tensor, group_starts: Tensor
) -> Tensor:
    return _launcher("fp8_tensorwise_variable_k_")(grad, input, grad_scale, input_scale, group_starts)


@_declared("gemm", operand_formats=[("fp8.row", "fp8.row")], pinned={"K": _TWO_STEPS})
def fp8_row_forward(a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, group_starts: Tensor) -> Tensor:
    require_unit_stride("it", a_scale=a_scale[:, 0], w_scale=w_scale[..., 0])
    return _launcher("fp8_rowwise_")(a, w, a_scale[:, 0], w_scale[..., 0], group_starts, trans_b=True)


@_declared("wgrad", operand_formats=[("fp8.column", "e5m2.column")])
def fp8_row_wgrad(grad: Tensor, grad_scale: Tensor, input: Tensor, input_scale: Tensor, group_starts: Tensor) -> Tensor:
    require_unit_stride("it", grad_scale=grad_scale, input_scale=input_scale)
    return _launcher("fp8_rowwise_variable_k_")(grad, input, grad_scale[0], input_scale[0], group_starts)


@_declared("dgrad", operand_formats=[("e5m2.1x128", "fp8.128x128")], pinned={"N": _TWO_STEPS})
def fp8_block_dgrad(
    grad: Tensor, grad_scale: Tensor, weight: Tensor, weight_scale: Tensor, group_starts: Tensor
) -> Tensor:
    return _launcher("fp8_blockwise_")(grad, weight, grad_scale.T, weight_scale, group_starts, trans_b=False)


@_declared("wgrad", operand_formats=[("fp8.128x1", "fp8.128x1")], pinned=_PADDED)
def fp8_block_wgrad(
    grad: Tensor, grad_scale: Tensor, input: Tensor, input_scale: Tensor, padded_starts: Tensor
) -> Tensor:
    return _launcher("fp8_blockwise_variable_k_")(grad, input, grad_scale, input_scale, padded_starts)


def _mx_forward(name: str) -> Callable[..., Tensor]:
    @_declared("gemm", operand_formats=[(name, name)], pinned={**_PADDED, "K": [128, 256, 384]})
    def adapter(a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, padded_starts: Tensor) -> Tensor:
        outputs, depth = w.shape[1], 32 * w_scale.shape[2]
        return _launcher(f"{name}_")(a, a_scale, w, w_scale, padded_starts, outputs, depth, num_cu=compute_units())

    return adapter


mxfp8_forward, mxfp4_forward = _mx_forward("mxfp8"), _mx_forward("mxfp4")


@_declared("wgrad", operand_formats=[("mxe5m2", "mxfp8")], pinned=_PADDED)
def mxfp8_wgrad(grad: Tensor, grad_scale: Tensor, input: Tensor, input_scale: Tensor, padded_starts: Tensor) -> Tensor:
    sizes = (grad.shape[1], input.shape[1], len(padded_starts) - 1)
    operands = (grad.T, grad_scale.T, input.T, input_scale.T)
    return _launcher("mxfp8_variable_k_")(*operands, padded_starts, *sizes, num_cu=compute_units())


def _launcher(kind: str) -> Callable[..., Tensor]:
    file = next((f"{bits}_" for bits in ("fp8", "fp4") if bits in kind), "")
    found: Callable[..., Tensor] = getattr(_primus(f"grouped_gemm_{file}kernel"), f"grouped_gemm_{kind}triton_kernel")
    return found


@cache
def _primus(name: str) -> Any:
    """Without its model for choosing tiles, which is a compiled package, it takes its default ones."""
    arch = getattr(torch.cuda.get_device_properties(0), "gcnArchName", "")
    answers = {
        "primus_turbo.pytorch.core.utils.get_num_cus": compute_units,
        "primus_turbo.pytorch.core.utils.is_gfx950": lambda: arch.startswith("gfx950"),
        "primus_turbo.triton.utils.origami.origama_select_params": lambda *_, **__: None,
    }
    needed = ("primus_turbo.triton.grouped_gemm", "primus_turbo.triton.utils.triton_knobs_helper")
    return import_alone(f"primus_turbo.triton.grouped_gemm.{name}", needed, answers)
