"""Adapters in three steps, of which only aiter's own is timed."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
# The call of aiter, and what turns its result into the op's.
Steps = tuple[Callable[[], Any], Callable[[Any], Returned]]


def in_steps(**declared: Any) -> Callable[[Callable[Arguments, Steps[Returned]]], Callable[Arguments, Returned]]:
    """From a function that prepares operands and returns the other two steps, make the kernel that takes all three."""

    def declare(prepare: Callable[Arguments, Steps[Returned]]) -> Callable[Arguments, Returned]:
        @wraps(prepare)
        def kernel(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
            launch, finish = prepare(*args, **kwargs)
            return finish(launch())

        kernel.__dict__["moeverify"] = {**declared, "prepare": prepare}
        return kernel

    return declare
