"""A wgrad that a graph can capture, that needs no compiler, and that does its work `config` times."""

import torch

import moeverify


@moeverify.kernel("wgrad", configs=[8, 1, 0])
def wgrad(grad, input, topk_ids, topk_weights, weight_shape, config):
    experts = torch.arange(weight_shape[0], device=grad.device)[:, None, None]
    gates = ((topk_ids == experts) * topk_weights).sum(2, keepdim=True).double()
    dw = torch.zeros(weight_shape, dtype=grad.dtype, device=grad.device)
    for _ in range(config):
        dw.copy_(((gates * grad.double()).mT @ input.double()).float())
    return dw
