"""What Triton is compiling for."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

from moeverify_kernels.tuned import tuned_config


class Target(NamedTuple):
    backend: str | None
    arch: str | None

    @property
    def is_hopper(self) -> bool:
        """The interpreter may stand in for one, but it cannot run its assembly."""
        return self == ("cuda", "90") and not triton.knobs.runtime.interpret

    @property
    def compute_units(self) -> int:
        """1 where there is no device, as when compiling for another machine."""
        return _compute_units(torch.cuda.current_device()) if torch.cuda.is_initialized() else 1

    def tuned(self, kernel: str, fields: Mapping[str, object]) -> Any:
        """The config that a tuned table gives for these fields of a case, or None."""
        return tuned_config(kernel, self.arch, self.compute_units, fields)


@cache
def _compute_units(device: int) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def current_target() -> Target:
    try:
        target = triton.runtime.driver.active.get_current_target()
    except RuntimeError:  # The interpreter needs no driver.
        return Target(None, None)
    return Target(target.backend, str(target.arch))


def with_plan_in_name(stem: str) -> Callable[[Any], str]:
    """For `triton.jit(repr=...)`, so that a trace shows which plan ran."""
    return lambda specialization: f"{stem}_{specialization.constants['NAME']}"
