"""What Triton is compiling for."""

from typing import NamedTuple

import triton


class Target(NamedTuple):
    backend: str | None
    arch: str | None


def current_target() -> Target:
    try:
        target = triton.runtime.driver.active.get_current_target()
    except RuntimeError:  # The interpreter needs no driver.
        return Target(None, None)
    return Target(target.backend, str(target.arch))
