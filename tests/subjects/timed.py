"""wgrad kernels for the fake device, and configs that go wrong in one way each."""

import ctypes
import importlib
import os
import signal
import time
from pathlib import Path

import psutil
import torch
from fake_device import Device, spend

import moeverify


def product(grad, input, topk_ids, topk_weights, weight_shape):
    dw = torch.zeros(weight_shape, dtype=grad.dtype, device=grad.device)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero().T
        dw[expert] = (grad[tokens].float() * topk_weights[tokens, slots, None]).T @ input[tokens].float()
    return dw


def taking(microseconds, then=lambda dw: dw):
    def kernel(grad, input, topk_ids, topk_weights, weight_shape):
        spend(microseconds)
        return then(product(grad, input, topk_ids, topk_weights, weight_shape))

    return kernel


def throw(error):
    raise error


def drift(dw):
    drift.has_begun = Device.is_timed or getattr(drift, "has_begun", False)
    return dw * 2 if drift.has_begun else dw


quick, slow = taking(150), taking(350)
wrong = taking(1, lambda dw: dw * 2)
synchronises = taking(250, lambda dw: throw(RuntimeError("waits for the host")) if Device.is_capturing else dw)
escapes_the_graph = taking(1, lambda dw: None if Device.is_replaying else dw)
crashes_when_timed = taking(1, lambda dw: ctypes.string_at(0) if Device.is_timed else dw)
goes_wrong_when_timed = taking(1, drift)


def kill_the_tuner():
    """Once, and only a process that the test has named."""
    if (order := Path("kill-me")).exists():
        tuner = int(order.read_text())
        assert tuner in [parent.pid for parent in psutil.Process().parents()]
        order.unlink()
        os.kill(tuner, signal.SIGKILL)
        time.sleep(1e6)


FAULTS = {
    "segfault": lambda dw, tokens: ctypes.string_at(0),
    "hang": lambda dw, tokens: time.sleep(1e6),
    "no module": lambda dw, tokens: importlib.import_module("a_build_that_failed"),
    "no memory": lambda dw, tokens: throw(torch.OutOfMemoryError("out of memory")),
    "refusal": lambda dw, tokens: throw(NotImplementedError("=1+1")),
    "wrong": lambda dw, tokens: dw * 2,
    "wrong at a boundary": lambda dw, tokens: dw * 2 if tokens == 65 else dw,
    "kill": lambda dw, tokens: kill_the_tuner() or dw,
}
CANDIDATES = [
    *({"us": 1, "fault": fault} for fault in FAULTS if fault != "kill"),
    {"us": 450, "fault": "kill"},
    {"us": 150},
    {"us": 250},
]


def configurable(**declared):
    @moeverify.kernel("wgrad", **declared)
    def kernel(grad, input, topk_ids, topk_weights, weight_shape, config=None):
        config = config or {"us": 350}
        spend(config["us"])
        dw = product(grad, input, topk_ids, topk_weights, weight_shape)
        if "fault" not in config:
            return dw
        with Path("calls.txt").open("a") as log:
            print(config["fault"], file=log)
        return FAULTS[config["fault"]](dw, len(grad))

    return kernel


troubled = configurable(candidates=CANDIDATES)
hopeless = configurable(candidates=lambda case: [{"us": case.T, "fault": fault} for fault in ("wrong", "segfault")])
with_configs = configurable(configs=[{"us": 450}, {"us": 50, "made of": object()}, {"us": 250}])
unlisted = configurable(candidates=lambda case: 1 / 0)
unwritable = configurable(candidates=[object()])
