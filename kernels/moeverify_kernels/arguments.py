"""Checks on a launcher's arguments. None of them reads device memory."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def common_dtype(**tensors: Tensor) -> str:
    """As a case spells it."""
    first, *others = dtypes = [tensor.dtype for tensor in tensors.values()]
    if first not in _DTYPES or any(other != first for other in others):
        names, found = " and ".join(tensors), " and ".join(map(str, dtypes))
        raise TypeError(f"{names} must both be bf16, fp16 or fp32, not {found}")
    return _DTYPES[first]


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether Triton can tell that its rows may be read in vectors."""
    *outer, inner = tensor.stride()
    return inner == 1 and not any(size % 16 for size in (*outer, tensor.shape[-1], tensor.data_ptr()))


def is_beyond_int32(tensor: Tensor) -> bool:
    """Whether an element's offset from the first needs more than 31 bits."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) >= 1 << 31


def require_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")


def require_contiguous(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")


def agreed(plan: str, name: str, given: Value | None, planned: Value) -> Value:
    """Nothing that a plan decides can be overridden."""
    if given is not None and given != planned:
        raise ValueError(f"{plan} has {name}={planned!r}, not {given!r}")
    return planned


def require_no_objection(plan: str, objections: Sequence[str]) -> None:
    if objections:
        raise ValueError(f"for {plan}, {'; '.join(objections)}")
