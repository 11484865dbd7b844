"""Kernels that declare `prepare`: sound ones, and ones whose work is not in their launch."""

from functools import wraps

import torch
from fake_device import Device, spend
from timed import product

import moeverify
from moeverify_kernels.aiter_dropped_routes import require_no_dropped_ids, supports_routing
from moeverify_kernels.aiter_steps import in_steps


def unchanged(dw):
    return dw


@in_steps(op="wgrad", configs=[250, 150])
def sound(grad, input, topk_ids, topk_weights, weight_shape, config):
    spend(1000)
    experts, rows, columns = weight_shape
    copied = grad.clone()

    def launch():
        spend(config)
        return product(input, copied, topk_ids, topk_weights, (experts, columns, rows))

    return launch, lambda dw: spend(1000) or dw.mT.contiguous()


@wraps(sound)
def wrapped(**arguments):
    return sound(**arguments)


def misplacing(steps):
    """`steps` gets a function that does all the work, and returns (launch, finish)."""

    @in_steps(op="wgrad")
    def kernel(grad, input, topk_ids, topk_weights, weight_shape):
        return steps(lambda: product(grad, input, topk_ids, topk_weights, weight_shape))

    return kernel


def ignored_when_finishing(work):
    dw = work()
    return lambda: torch.zeros(1), lambda _: dw


def unseen_by_the_graph(work):
    dw = work()

    def launch():
        if not Device.is_replaying:
            dw.copy_(work())

    return launch, lambda _: dw


returns_what_was_prepared = misplacing(lambda work: (work().detach, unchanged))
copies_what_was_prepared = misplacing(lambda work: (work().clone, unchanged))
finishes_with_what_was_prepared = misplacing(ignored_when_finishing)
works_when_finishing = misplacing(lambda work: (lambda: torch.zeros(1), lambda _: work()))
escapes_the_graph = misplacing(unseen_by_the_graph)
launches_wrongly = misplacing(lambda work: (lambda: work() * 2, unchanged))


@moeverify.kernel("wgrad", prepare=lambda **arguments: product(**arguments))
def returns_no_steps(grad, input, topk_ids, topk_weights, weight_shape):
    return product(grad, input, topk_ids, topk_weights, weight_shape)


@in_steps(op="reduce", supports=supports_routing)
def refuses_dropped_routes(route_out, topk_ids, num_experts):
    """Only that refusal could make it wait for the host."""
    require_no_dropped_ids(topk_ids, num_experts)
    return lambda: route_out.float().sum(1), torch.Tensor.bfloat16


@in_steps(op="sort")
def sorts_when_preparing(topk_ids, topk_weights, num_experts, block_size_m):
    from aiter.fused_moe import moe_sorting

    arrays = moe_sorting(topk_ids, topk_weights, num_experts, 1, torch.bfloat16, block_size_m)[:4]
    return lambda: [array.clone() for array in arrays], tuple
