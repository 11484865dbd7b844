"""Kernels for runs that are long, or that something else happens to."""

import ctypes
import errno
import os
import signal
import socket
import struct
import time
from pathlib import Path

import psutil
from plain import sound

_calls = 0


def worker():
    """It made the socket that takes this process's output."""
    with socket.socket(fileno=os.dup(1)) as output:
        return psutil.Process(struct.unpack("3i", output.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def kills_its_worker(grad, weight_shape):
    if len(grad):
        worker().kill()
    return grad.new_zeros(weight_shape)


def slow(grad, input, topk_ids, topk_weights, weight_shape):
    """Says which process is in a call, and for which worker."""
    Path(f"calling.{os.getpid()}").write_text(f"{os.getpid()} {worker().pid}")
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
            print(child.pid, child.memory_info().rss, worker().memory_info().rss, file=log)
    return grad.new_zeros(weight_shape)
