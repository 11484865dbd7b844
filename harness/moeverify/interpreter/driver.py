"""A driver for code that asks Triton which architecture it is on."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeverify.architectures import Architecture


@dataclass
class _Driver:
    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotImplementedError(f"the interpreter has no driver.{name}")


def install(architecture: Architecture) -> None:
    name = architecture.name
    if name.startswith("sm_"):
        target = GPUTarget("cuda", int(name.removeprefix("sm_")), architecture.wave_size)
    else:
        target = GPUTarget("hip", name, architecture.wave_size)
    triton.runtime.driver.set_active(_Driver(target))
    # Launchers often select their operands' device and wait for it, neither of which means anything here.
    vars(torch.cuda).update(device=nullcontext, synchronize=lambda device=None: None)
