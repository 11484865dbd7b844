"""A driver for code that asks Triton which architecture it is on."""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from moeverify.architectures import Architecture
from moeverify.interpreter.absent_gpu import answer_for_torch, triton_target
from moeverify.interpreter.refusals import StandIn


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
