"""Kernels for runs that are long, or that something else happens to."""

import ctypes
import errno
import os
import signal
import time
from pathlib import Path

import psutil
from plain import sound

_calls = 0


def slow(grad, input, topk_ids, topk_weights, weight_shape):
    """Says which process is in a call."""
    Path(f"calling.{os.getpid()}").write_text(str(os.getpid()))
    Path(f"calling.{os.getpid()}").replace("calling")
    time.sleep(0.03)
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


def waits_to_be_released(grad, input, topk_ids, topk_weights, weight_shape):
    Path("calling").touch()
    while not Path("released").exists():
        time.sleep(0.05)
    return sound(grad, input, topk_ids, topk_weights, weight_shape)


def always_segfaults(grad):
    ctypes.string_at(0)


def is_always_killed(grad):
    os.kill(os.getpid(), signal.SIGKILL)


def cannot_be_cached(grad):
    raise RuntimeError("the compiler failed") from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def logs_memory(grad, weight_shape):
    """Right for an empty batch. It logs the resident bytes of its own process, and of the worker."""
    global _calls
    _calls += 1
    if _calls % 500 == 0:
        child = psutil.Process()
        with Path("memory").open("a") as log:
            print(child.pid, child.memory_info().rss, child.parent().parent().memory_info().rss, file=log)
    return grad.new_zeros(weight_shape)
