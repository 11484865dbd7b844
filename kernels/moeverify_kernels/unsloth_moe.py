"""Adapters for unsloth's grouped GEMM, whose folder is imported alone at the first call."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import declared, is_on_amd
from moeverify_kernels.alone import import_alone

_declared = partial(declared, operand_formats=[("bf16", "bf16")], needs_all_routes=True)
# Its kernels assert, as they compile, that these sizes are whole tiles.
_WHOLE_TILES = [32, 96, 160]


@_declared("gemm", pinned={"K": _WHOLE_TILES})
def forward(a: Tensor, w: Tensor, group_sizes: Tensor, gather_index: Tensor, top_k: int) -> Tensor:
    """With `permute_x`, as in a layer's first product."""
    y: Tensor = _unsloth()._grouped_gemm_forward_impl(a, w, top_k, group_sizes, gather_index, permute_x=True)
    return y


@_declared("dgrad", pinned={"grad_per_route": True, "input_per_route": True, "N": _WHOLE_TILES, "K": _WHOLE_TILES})
def dx(grad: Tensor, weight: Tensor, group_sizes: Tensor, gather_index: Tensor, top_k: int) -> Tensor:
    """With `permute_y`, as for a layer's second product."""
    result: Tensor = _unsloth()._grouped_gemm_dX_impl(grad, weight, gather_index, group_sizes, top_k, permute_y=True)
    return result


@_declared("wgrad", sorted_operands=["grad"])
def dw(grad: Tensor, input: Tensor, group_sizes: Tensor, gather_index: Tensor, top_k: int) -> Tensor:
    """With `permute_x`."""
    result: Tensor = _unsloth()._grouped_gemm_dW_impl(input, grad, group_sizes, gather_index, top_k, permute_x=True)
    return result


@_declared("wgrad", out_holds="addend", out_dtype="fp32")
def dw_accumulate(grad: Tensor, input: Tensor, group_sizes: Tensor, row_routes: Tensor, out: Tensor) -> None:
    _unsloth()._grouped_gemm_dW_accumulate_impl(input, grad, group_sizes, row_routes, out, 1)


@cache
def _unsloth() -> Any:
    answers = {
        "unsloth.DEVICE_TYPE": "hip" if is_on_amd() else "cuda",
        "unsloth.device_type.cuda_visible_capabilities": lambda: [torch.cuda.get_device_capability()],
        "unsloth.kernels.utils.torch_gpu_device": torch.cuda.device,
    }
    kernels = [f"unsloth.kernels.moe.grouped_gemm.kernels.{name}" for name in ("forward", "backward", "autotuning")]
    return import_alone("unsloth.kernels.moe.grouped_gemm.interface", kernels, answers)
