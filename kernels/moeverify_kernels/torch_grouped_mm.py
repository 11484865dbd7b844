"""Adapters for `torch._grouped_mm`, in each of the three products of a training step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from moeverify_kernels.adapting import declared, require_unit_stride

_BF16 = [("bf16", "bf16")]
# How it states its limits, as a RuntimeError like any fault of the device.
_LIMITS = ("strides should be multiple of 16 bytes", "Invalid strides/sizes", "aligned to 16 bytes", "1024 groups")


def grouped_mm(left: Tensor, right: Tensor, group_ends: Tensor) -> Tensor:
    with torch_limits():
        return torch._grouped_mm(left, right, offs=group_ends)


@contextmanager
def torch_limits() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(limit in str(error) for limit in _LIMITS):
            raise NotImplementedError(str(error)) from None
        raise


@declared("gemm", operand_formats=_BF16)
def forward(a: Tensor, w: Tensor, group_ends: Tensor) -> Tensor:
    return grouped_mm(a, w.mT, group_ends)


@declared("dgrad", operand_formats=_BF16)
def dgrad(grad: Tensor, weight: Tensor, group_ends: Tensor) -> Tensor:
    return grouped_mm(grad, weight, group_ends)


@declared("wgrad", operand_formats=_BF16)
def wgrad(grad: Tensor, input: Tensor, group_ends: Tensor) -> Tensor:
    # Otherwise the device asserts that each group begins at a multiple of 16 bytes.
    require_unit_stride("it", grad=grad, input=input)
    return grouped_mm(grad.T, input, group_ends)
