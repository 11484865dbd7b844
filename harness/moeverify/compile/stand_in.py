"""What a launcher may ask of Triton's driver and of torch, answered for a GPU that is not there."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moeverify.architectures import Architecture
from moeverify.compile.operands import NeedsValues, is_blank
from moeverify.interpreter.absent_gpu import answer_for_torch, triton_target
from moeverify.interpreter.refusals import StandIn

_GPU = torch.device("cuda", 0)
_ANSWERS = {
    Tensor.device.__get__: _GPU,
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
}


@cache
def install(architecture: Architecture) -> None:
    """For good: launchers read the architecture when they are imported, so a process serves only one."""
    properties = answer_for_torch(architecture)
    limits = {"max_shared_mem": architecture.lds, "multiprocessor_count": properties.multi_processor_count}
    utils = SimpleNamespace(get_device_properties=lambda device: {**limits, "warpSize": properties.warp_size})
    triton.runtime.driver.set_active(_CompilingDriver(triton_target(architecture), utils))
    runtime, other = ("hip", "cuda") if architecture.is_amd else ("cuda", "hip")
    vars(torch.version).update({runtime: getattr(torch.version, runtime) or "0.0", other: None})
    vars(torch.cuda).update(
        is_available=lambda: True, device_count=lambda: 1, is_current_stream_capturing=lambda: False
    )


class AsIfOnGpu(TorchFunctionMode):
    """Tensors stay in the host's memory, and say that they are on the GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ANSWERS:
            return _ANSWERS[func]
        if func is Tensor.cuda:
            return args[0]
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and is_blank(args[0]):
            raise NeedsValues(f"Tensor.{func.__name__}")
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _off_gpu(kwargs["device"])
        return func(*(map(_off_gpu, args) if func is Tensor.to else args), **kwargs)


def _off_gpu(value: object) -> object:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


@dataclass
class _CompilingDriver(StandIn):
    stands_for = "Triton's driver"
    target: Any
    utils: SimpleNamespace

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return _GPU
