"""Launchers that differ in what they ask of a compiler. None is ever run, so none computes its op."""

import os
import time

import torch
import triton
import triton.language as tl

import moeverify

SMALL, TOO_LARGE = {"DEPTH": 32}, {"DEPTH": 1024}


@triton.jit
def product(a, b, out, DEPTH: tl.constexpr):
    tl.static_assert(DEPTH >= 16)
    rows, depth = tl.arange(0, 64), tl.arange(0, DEPTH)
    left, right = tl.load(a + rows[:, None] * DEPTH + depth), tl.load(b + depth[:, None] * 64 + rows)
    tl.store(out + rows[:, None] * 64 + rows, tl.dot(left, right))


@triton.jit
def copy(source, out):
    tl.store(out, tl.load(source))


@triton.jit
def hoard(source, out, steps, SIZE: tl.constexpr):
    total = tl.zeros((SIZE,), tl.float32)
    for step in range(steps):
        total = total * 0.5 + tl.load(source + step) * tl.arange(0, SIZE)
    tl.store(out, tl.sum(total))


@triton.jit
def mixed_product(a, w, w_scale, out):
    rows, depth = tl.arange(0, 32), tl.arange(0, 64)
    left, right = tl.load(a + rows[:, None] * 64 + depth), tl.load(w + rows[:, None] * 32 + rows)
    scales = tl.load(w_scale + rows[:, None] * 2 + tl.arange(0, 2))
    tl.store(out + rows[:, None] * 32 + rows, tl.dot_scaled(left, None, "bf16", right, scales, "e2m1"))


def widens_its_activations(a, w, w_scale):
    mixed_product[(1,)](a.bfloat16(), w, w_scale, torch.empty(32, 32, device=a.device))


def tiled(grad, input, weight_shape, config=SMALL):
    assert grad.is_cuda
    assert grad.device.type == "cuda"
    out = torch.zeros(weight_shape, device="cuda")
    product[(1,)](grad.T.contiguous(), input, out, **config)
    return out.to(grad.dtype)


@moeverify.kernel(configs=[TOO_LARGE, SMALL])
def one_config_too_large(grad, input, weight_shape, config):
    return tiled(grad, input, weight_shape, config)


def autotuned(*configs):
    tuner = triton.autotune([triton.Config(config) for config in configs], key=[])(product)
    return lambda grad, input, weight_shape: tuner[(1,)](grad, input, grad.new_empty(weight_shape, dtype=torch.float32))


tunes = autotuned(TOO_LARGE, {"DEPTH": 8}, SMALL)
tunes_in_vain = autotuned(TOO_LARGE, {"DEPTH": 8})


def falls_back(grad, input, weight_shape):
    try:
        return tiled(grad, input, weight_shape, TOO_LARGE)
    except triton.OutOfResources:
        return tiled(grad, input, weight_shape, SMALL)


def does_not_build(grad, input, weight_shape):
    return tiled(grad, input, weight_shape, {"DEPTH": 48})


def spills(grad, weight_shape):
    hoard[(1,)](
        grad, grad.new_empty(weight_shape), len(grad), SIZE=1 << 16 if torch.version.cuda else 1 << 17, num_warps=16
    )


def reads_its_routing(grad, input, num_tokens_post_padded, topk_ids, weight_shape):
    assert num_tokens_post_padded.item() >= int(topk_ids.flatten().bincount().sum()) > 0
    return tiled(grad, input, weight_shape)


def reading_a_result(read):
    def kernel(grad, topk_ids, weight_shape):
        count = topk_ids.new_zeros(1)
        copy[(1,)](topk_ids, count)
        read(count + 1)

    return kernel


reads_item = reading_a_result(int)
reads_list = reading_a_result(lambda count: count.cpu().tolist())
reads_shape = reading_a_result(torch.nonzero)


def asks_the_architecture(grad, input, weight_shape):
    raise NotImplementedError(f"{IMPORTED_FOR} {torch.cuda.get_device_properties(grad.device).multi_processor_count}")


def aborts(grad, weight_shape):
    os.abort()


def hangs(grad, weight_shape):
    time.sleep(1e6)


IMPORTED_FOR = triton.runtime.driver.active.get_current_target().arch
