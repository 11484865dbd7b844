"""PyTorch wgrad kernels whose launchers take long, and never wait for the current stream."""

import time

import torch


def slow(grad, input, topk_ids, topk_weights, weight_shape):
    time.sleep(0.2)
    routed = topk_ids[..., None] == torch.arange(weight_shape[0], device=grad.device)
    gates = torch.where(routed, topk_weights[..., None], 0).sum(1)
    terms = gates[:, :, None, None] * grad[:, None, :, None].float() * input[:, None, None, :].float()
    return terms.sum(0).to(grad.dtype)


def slow_on_default_stream(grad, input, topk_ids, topk_weights, weight_shape):
    with torch.cuda.stream(torch.cuda.default_stream()):
        dw = slow(grad, input, topk_ids, topk_weights, weight_shape)
    torch.cuda.default_stream().synchronize()
    return dw
