"""What launchers ask torch and Triton about their GPU, answered from the table of architectures."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeverify.architectures import Architecture
from moeverify.hooks.as_if_on_gpu import GPU
from moeverify.hooks.refusals import StandIn

# For an architecture of which no product is known. It sizes the grids of persistent kernels.
_ASSUMED_COMPUTE_UNITS = 256


@dataclass(frozen=True)
class Properties(StandIn):
    """Under torch's names."""

    stands_for = "torch.cuda.get_device_properties()"
    name: str
    gcnArchName: str
    major: int
    minor: int
    multi_processor_count: int
    warp_size: int


def triton_target(architecture: Architecture) -> Any:
    if architecture.is_amd:
        return GPUTarget("hip", architecture.name, architecture.wave_size)
    return GPUTarget("cuda", int(architecture.name.removeprefix("sm_")), architecture.wave_size)


def _is_asked_by_others(depth: int = 1) -> bool:
    """Than torch, whose compiler would go on to use the GPU."""
    return not sys._getframe(depth).f_globals.get("__name__", "").startswith("torch.")


def answer_for_torch(architecture: Architecture) -> Properties:
    name, product = architecture.name, next(iter(architecture.products), None)
    major, minor = (int(name[3:-2]), int(name[-2], 16)) if architecture.is_amd else divmod(int(name[3:]), 10)
    card, units = (product.name, product.compute_units) if product else (name, _ASSUMED_COMPUTE_UNITS)
    properties = Properties(card, name, major, minor, units, architecture.wave_size)
    vars(torch.cuda).update(
        is_available=_is_asked_by_others,
        device_count=lambda: int(_is_asked_by_others(depth=2)),
        is_current_stream_capturing=lambda: False,
        current_stream=lambda device=None: _Stream(),
        device=nullcontext,
        current_device=lambda: 0,
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
        get_device_properties=lambda device=None: properties,
        get_device_capability=lambda device=None: (major, minor),
        get_device_name=lambda device=None: card,
    )
    runtime, other = ("hip", "cuda") if architecture.is_amd else ("cuda", "hip")
    vars(torch.version).update({runtime: getattr(torch.version, runtime) or "0.0", other: None})
    return properties


@dataclass
class Driver(StandIn):
    stands_for = "Triton's driver"
    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


@dataclass
class CompilingDriver(Driver):
    utils: SimpleNamespace

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return GPU


@dataclass(frozen=True)
class _Stream(StandIn):
    """The only one. Launchers keep a workspace for each."""

    stands_for = "torch.cuda.current_stream()"
    cuda_stream = stream_id = device_index = 0
    device = GPU

    def synchronize(self) -> None:
        """A launch has ended when it returns."""


@cache
def pose_as(architecture: Architecture) -> CompilingDriver:
    """For good: launchers read the architecture when they are imported, so a process serves only one."""
    properties = answer_for_torch(architecture)
    limits = {"max_shared_mem": architecture.lds, "multiprocessor_count": properties.multi_processor_count}
    utils = SimpleNamespace(get_device_properties=lambda device: {**limits, "warpSize": properties.warp_size})
    triton.runtime.driver.set_active(driver := CompilingDriver(triton_target(architecture), utils))
    return driver
