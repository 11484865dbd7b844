"""Layers whose faults lie in a backward function of their own."""

import torch

import moeverify
from moeverify_suites.specimens.bases.torch_training import TrainingLayer


class _Backwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, change):
        ctx.change = change
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


def _of_busy_experts(dw):
    result, is_busy = torch.empty_like(dw), dw.flatten(1).any(1)
    result[is_busy] = dw[is_busy]
    return result


@moeverify.kernel("backward")
def leaves_idle_weights_unwritten(x, w1, w2, topk_ids, topk_weights):
    return TrainingLayer()(x, _Backwards.apply(w1, _of_busy_experts), w2, topk_ids, topk_weights)


@moeverify.kernel("backward")
def takes_grad_for_contiguous(x, w1, w2, topk_ids, topk_weights):
    out = TrainingLayer()(x, w1, w2, topk_ids, topk_weights)
    return _Backwards.apply(out, lambda grad: grad.as_strided(grad.shape, (grad.shape[1], 1)))
