"""PyTorch wgrad kernels that fail only under known conditions."""

import ctypes
import itertools
import random
import time

import torch
from plain import sound


def drops_tail_of_later_slots(grad, input, topk_ids, topk_weights, weight_shape):
    dw = sound(grad, input, topk_ids, topk_weights, weight_shape)
    if topk_ids.shape[1] > 1:
        dw[..., input.shape[1] // 64 * 64 :] = 0
    return dw


def crashes_from_five_tokens(grad, input, topk_ids, topk_weights, weight_shape):
    if len(grad) >= 5:
        ctypes.string_at(0)
    # Another failure, into which shrinking must not slip.
    assert len(grad) != 2
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


def hangs_on_fp16(grad, input, topk_ids, topk_weights, weight_shape):
    if grad.dtype == torch.float16:
        time.sleep(1e6)
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


def is_flaky(grad, input, topk_ids, topk_weights, weight_shape):
    if random.SystemRandom().random() < 0.3:
        raise RuntimeError("lost a race")
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


_calls = itertools.count()


def fails_when_cold(grad, input, topk_ids, topk_weights, weight_shape):
    assert next(_calls) or len(grad) < 3
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


def is_slow_and_wrong(grad, input, topk_ids, topk_weights, weight_shape):
    time.sleep(0.5)
    return 3 * sound(grad, input, topk_ids, topk_weights, weight_shape)
