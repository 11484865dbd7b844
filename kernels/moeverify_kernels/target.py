"""What Triton is compiling for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton


class Target(NamedTuple):
    backend: str | None
    arch: str | None

    @property
    def is_hopper(self) -> bool:
        """The interpreter may stand in for one, but it cannot run its assembly."""
        return self == ("cuda", "90") and not triton.knobs.runtime.interpret


def current_target() -> Target:
    try:
        target = triton.runtime.driver.active.get_current_target()
    except RuntimeError:  # The interpreter needs no driver.
        return Target(None, None)
    return Target(target.backend, str(target.arch))


def with_plan_in_name(stem: str) -> Callable[[Any], str]:
    """For `triton.jit(repr=...)`, so that a trace shows which plan ran."""
    return lambda specialization: f"{stem}_{specialization.constants['NAME']}"
