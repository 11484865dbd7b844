"""Triton MoE kernels. They load on first use, so that `plans` can be read without torch or Triton."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moeverify_kernels.activation import moe_activation
    from moeverify_kernels.align import moe_align
    from moeverify_kernels.backward import moe_backward
    from moeverify_kernels.dgrad import moe_dgrad
    from moeverify_kernels.gate_grad import moe_gate_grad
    from moeverify_kernels.gemm import moe_gemm
    from moeverify_kernels.layer import moe_layer
    from moeverify_kernels.quantize import moe_quantize
    from moeverify_kernels.reduce import moe_reduce
    from moeverify_kernels.router import moe_router
    from moeverify_kernels.sort import moe_sort
    from moeverify_kernels.stage1 import moe_stage1
    from moeverify_kernels.stage2 import moe_stage2
    from moeverify_kernels.wgrad import moe_wgrad

__all__ = [
    "moe_activation",
    "moe_align",
    "moe_backward",
    "moe_dgrad",
    "moe_gate_grad",
    "moe_gemm",
    "moe_layer",
    "moe_quantize",
    "moe_reduce",
    "moe_router",
    "moe_sort",
    "moe_stage1",
    "moe_stage2",
    "moe_wgrad",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.removeprefix('moe_')}"), name)
