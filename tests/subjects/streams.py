"""PyTorch wgrad kernels whose launchers take long, wait, or use the wrong stream."""

import time

import torch


def _wgrad(grad, input, topk_ids, topk_weights, weight_shape):
    routed = topk_ids[..., None] == torch.arange(weight_shape[0], device=grad.device)
    gates = torch.where(routed, topk_weights[..., None], 0).sum(1)
    terms = gates[:, :, None, None] * grad[:, None, :, None].float() * input[:, None, None, :].float()
    return terms.sum(0).to(grad.dtype)


def slow(grad, input, topk_ids, topk_weights, weight_shape):
    time.sleep(0.2)
    return _wgrad(grad, input, topk_ids, topk_weights, weight_shape)


def waits(grad, input, topk_ids, topk_weights, weight_shape):
    torch.cuda.current_stream().synchronize()
    return _wgrad(grad, input, topk_ids, topk_weights, weight_shape)


def waits_for_the_device(grad, input, topk_ids, topk_weights, weight_shape):
    torch.cuda.synchronize()
    return _wgrad(grad, input, topk_ids, topk_weights, weight_shape)


def waits_then_strays(grad, input, topk_ids, topk_weights, weight_shape):
    """Its last step is on the default stream. Only a busy one makes that late, since its caller is slow to look."""
    dw = waits(grad, input, topk_ids, topk_weights, weight_shape)
    out = torch.empty_like(dw)
    torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):
        out.copy_(dw)
    time.sleep(0.02)
    return out


def slow_on_default_stream(grad, input, topk_ids, topk_weights, weight_shape):
    with torch.cuda.stream(torch.cuda.default_stream()):
        dw = slow(grad, input, topk_ids, topk_weights, weight_shape)
    torch.cuda.default_stream().synchronize()
    return dw


def spins(grad, weight_shape):
    torch.cuda._sleep(1 << 40)
    return grad.new_empty(weight_shape)
