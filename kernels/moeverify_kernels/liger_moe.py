"""Adapters for Liger's fused MoE, whose files are imported alone at the first call."""

from functools import cache, partial
from typing import Any

from torch import Tensor

from moeverify_kernels.adapting import declared
from moeverify_kernels.alone import import_alone

_declared = partial(declared, operand_formats=[("bf16", "bf16")], needs_all_routes=True)


# It adds the parts of each gate's gradient atomically, in the gradient's dtype.
@_declared("backward", accumulate="output")
def fused_moe(x: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    out: Tensor = _liger().LigerFusedMoEFunction.apply(x, w1, w2, topk_ids, topk_weights)
    return out


@_declared("wgrad", sorted_operands=["grad"], out_holds="zeros")
def dw1(grad: Tensor, input: Tensor, row_tokens: Tensor, group_starts: Tensor, out: Tensor) -> None:
    experts, outputs, inputs = out.shape
    _liger()._moe_bwd_dW1_kernel[partial(_grid, experts, inputs, outputs)](
        *(input, grad, row_tokens, group_starts, out, inputs, _half(outputs)),
        *(*input.stride(), *grad.stride(), *out.stride()),
    )


@_declared("wgrad", sorted_operands=["input"], out_holds="zeros")
def dw2(grad: Tensor, input: Tensor, row_tokens: Tensor, group_starts: Tensor, out: Tensor) -> None:
    experts, outputs, inputs = out.shape
    _liger()._moe_bwd_dW2_kernel[partial(_grid, experts, inputs, outputs)](
        *(input, grad, row_tokens, group_starts, out, outputs, inputs),
        *(*input.stride(), *grad.stride(), *out.stride()),
    )


@declared("reduce", needs_all_routes=True)
def token_aggregation(route_out: Tensor, topk_weights: Tensor, scatter_index: Tensor) -> Tensor:
    gates = topk_weights.flatten().contiguous()
    out: Tensor = _liger()._token_aggregation(route_out, gates, scatter_index, *topk_weights.shape, route_out.shape[1])
    return out


def _half(outputs: int) -> int:
    if outputs % 2:
        raise NotImplementedError("its outputs are a gate half and an up half")
    return outputs // 2


def _grid(experts: int, inputs: int, outputs: int, tiles: dict[str, int]) -> tuple[int, int]:
    return experts * -(-inputs // tiles["BLOCK_M"]), -(-outputs // tiles["BLOCK_N"])


@cache
def _liger() -> Any:
    needed = ("liger_kernel.ops.fused_moe_kernels", "liger_kernel.ops.utils", "liger_kernel.utils")
    return import_alone("liger_kernel.ops.fused_moe", needed)
