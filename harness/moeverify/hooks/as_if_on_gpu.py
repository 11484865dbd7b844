"""Tensors that stay in the host's memory, and say that they are on the GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)
_ANSWERS = {
    Tensor.device.__get__: GPU,
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
}


class AsIfOnGpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ANSWERS and not torch.compiler.is_compiling():  # It would compile for the GPU.
            return _ANSWERS[func]
        if func is Tensor.cuda:
            return args[0]
        kwargs = dict(kwargs or {})
        if func in (torch.histc, Tensor.histc) and not args[0].is_floating_point():  # Only a GPU counts integers.
            return func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _off_gpu(kwargs["device"])
        return func(*(map(_off_gpu, args) if func is Tensor.to else args), **kwargs)


def _off_gpu(value: object) -> object:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value
