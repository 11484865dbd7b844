"""Keeping a kernel's default dtype and device to itself, so that they cannot change the harness's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_HARNESS = (torch.float32, torch.device("cpu"))
_by_spec: dict[str, tuple[torch.dtype, torch.device]] = {}


@contextmanager
def defaults_of(spec: str) -> Iterator[None]:
    """Inside, the defaults are what this kernel's code last made them."""
    _set(*_by_spec.get(spec, _HARNESS))
    try:
        yield
    finally:
        _by_spec[spec] = (torch.get_default_dtype(), torch.get_default_device())
        _set(*_HARNESS)


def _set(dtype: torch.dtype, device: torch.device) -> None:
    torch.set_default_dtype(dtype)
    torch.set_default_device(None if device.type == "cpu" else device)
