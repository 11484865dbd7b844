"""Checks on a launcher's arguments. None of them reads device memory."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

Value = TypeVar("Value")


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
