"""The built-in wgrad kernel, followed by a spin of the device. `sensitivity` says how long, for each shape."""

import json
import os
from functools import wraps
from typing import Any

import torch
from torch import Tensor

import moeverify_kernels
from moeverify.bench.stopwatch import DeviceStopwatch
from moeverify.records.rounds import typical

_SPINS_PER_GRAPH = 20
_SHORT, _LONG = 10_000, 100_000


@wraps(moeverify_kernels.moe_wgrad)
def moe_wgrad(**arguments: Any) -> Tensor:
    dw = moeverify_kernels.moe_wgrad(**arguments)
    shape = ",".join(map(str, (len(arguments["grad"]), *arguments["weight_shape"])))
    torch.cuda._sleep(json.loads(os.environ["MOEVERIFY_SPIN_CYCLES"])[shape])
    return dw


def cycles_for(microseconds: dict[str, float]) -> dict[str, int]:
    """A launch takes time of its own, which would make the planted slowdown larger than it claims to be."""
    short, long = _spin_microseconds(_SHORT), _spin_microseconds(_LONG)
    rate = (_LONG - _SHORT) / (long - short)
    return {shape: max(0, round(_SHORT + (time - short) * rate)) for shape, time in microseconds.items()}


def _spin_microseconds(cycles: int) -> float:
    stopwatch = DeviceStopwatch()
    spins = stopwatch.captured(lambda: [torch.cuda._sleep(cycles) for _ in range(_SPINS_PER_GRAPH)])
    return typical([stopwatch.measure(spins, 20)]) / _SPINS_PER_GRAPH
