"""Which Triton is installed, found without importing it: that would fix its mode before the GPUs are known."""

from importlib import metadata
from importlib.util import find_spec

# All of these install the `triton` module.
_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


def triton_distributions() -> list[str]:
    """For each name, the one that comes first on the path."""
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in _DISTRIBUTIONS)
    return [f"{name} {distribution.version}" for name, distribution in found if distribution]


def triton_version() -> str | None:
    if find_spec("triton") is None:
        return None
    return next((entry.split()[1] for entry in triton_distributions()), "unknown")
