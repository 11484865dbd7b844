"""What launchers ask torch and Triton about their GPU, answered from the table of architectures."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeverify.architectures import Architecture
from moeverify.interpreter.refusals import StandIn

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


def answer_for_torch(architecture: Architecture) -> Properties:
    name, product = architecture.name, next(iter(architecture.products), None)
    major, minor = (int(name[3:-2]), int(name[-2], 16)) if architecture.is_amd else divmod(int(name[3:]), 10)
    card, units = (product.name, product.compute_units) if product else (name, _ASSUMED_COMPUTE_UNITS)
    properties = Properties(card, name, major, minor, units, architecture.wave_size)
    vars(torch.cuda).update(
        device=nullcontext,
        current_device=lambda: 0,
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
        get_device_properties=lambda device=None: properties,
        get_device_capability=lambda device=None: (major, minor),
        get_device_name=lambda device=None: card,
    )
    return properties


@dataclass
class _Driver(StandIn):
    stands_for = "Triton's driver"
    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


def install(architecture: Architecture) -> None:
    triton.runtime.driver.set_active(_Driver(triton_target(architecture)))
    answer_for_torch(architecture)
