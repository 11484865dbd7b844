"""Importing a module of ROCm/aiter, with an error that says what is missing."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from moeverify_kernels.alone import import_alone

_WHERE_FROM = "install it from https://github.com/ROCm/aiter, or put a checkout on PYTHONPATH"
# Without one of these, it is another package of the same name.
_ALWAYS_THERE = ("aiter.ops", "aiter.fused_moe")


def aiter_module(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        spec = find_spec("aiter")
        if spec is None:
            problem = "ROCm's aiter is not installed"
        elif error.name in _ALWAYS_THERE:
            problem = f"the aiter at {spec.origin} is not ROCm's (PyPI has an unrelated package of that name)"
        else:
            problem = f"the aiter at {spec.origin} has no {module}, so it is probably too old"
        raise ImportError(f"{problem}; {_WHERE_FROM}") from None


@cache
def aiter_alone(name: str, folder: str = "moe.") -> Any:
    """A module of aiter.ops.triton.moe, or of another `folder` there, without the parts of aiter that need ROCm."""
    folders = ("moe", "utils", "_triton_kernels", "_gluon_kernels")
    return import_alone(f"aiter.ops.triton.{folder}{name}", [f"aiter.ops.triton.{other}" for other in folders])
