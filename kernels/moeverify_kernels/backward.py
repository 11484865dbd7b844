"""A differentiable layer in bf16, fp16 or fp32, made of the other kernels."""

from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.activation import activation_backward, moe_activation
from moeverify_kernels.align import moe_align
from moeverify_kernels.dgrad import moe_dgrad
from moeverify_kernels.gate_grad import moe_gate_grad
from moeverify_kernels.gemm import moe_gemm
from moeverify_kernels.reduce import summed_routes
from moeverify_kernels.wgrad import moe_wgrad

_BLOCK = 64


def moe_backward(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "silu",
    swiglu_limit: float | None = None,
) -> Tensor:
    """[T, D], through which autograd reaches x, both weights and the gates."""
    out: Tensor = _Layer.apply(x, w1, w2, topk_weights, topk_ids, activation, swiglu_limit)  # type: ignore[no-untyped-call]
    return out


moe_backward.__dict__["moeverify"] = {
    "op": "backward",
    "deterministic": True,
    "accepts": ["large_ids", "duplicate_ids"],
}


class _Layer(torch.autograd.Function):
    """The rows of dropped routes are never written, and no sum reads them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w1: Tensor, w2: Tensor, gates: Tensor, ids: Tensor, *activation: Any) -> Tensor:
        aligned = moe_align(ids, len(w1), _BLOCK)
        z = moe_gemm(x, w1, gates, *aligned, _BLOCK).flatten(0, 1)
        h = moe_activation(z, *activation)
        y = moe_gemm(h, w2, gates, *aligned, _BLOCK, input_per_route=True)
        ctx.save_for_backward(x, w1, w2, gates, ids, z, h, y, *aligned)
        ctx.activation = activation
        return summed_routes(x.new_empty(x.shape), y, ids, len(w1), gates=gates)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, w1, w2, gates, ids, z, h, y, sorted_ids, experts, total) = grads, ctx.saved_tensors
        routing = sorted_ids, experts, total, len(w1), ids.shape[1]
        dh = moe_dgrad(grad, w2, ids, sorted_ids, experts, total, _BLOCK, gates, input_per_route=True)
        dz = activation_backward(z, dh, *ctx.activation)
        return (
            moe_dgrad(dz, w1, ids, sorted_ids, experts, total, _BLOCK, grad_per_route=True),
            moe_wgrad(dz, x, *routing, w1.shape, _BLOCK, grad_per_route=True),
            moe_wgrad(grad, h, *routing, w2.shape, _BLOCK, gates, input_per_route=True),
            moe_gate_grad(grad, y, ids, len(w1)),
            *(None, None, None),
        )
