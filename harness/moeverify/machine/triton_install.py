"""Which Triton is installed, found without importing it: that would fix its mode before the GPUs are known."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

# All of these install the `triton` module.
DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "amd-triton")


@dataclass(frozen=True)
class TritonDistribution:
    name: str
    version: str
    folder: Path

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def triton_distributions() -> list[TritonDistribution]:
    """For each name, the one that comes first on the path."""
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in DISTRIBUTIONS)
    return [TritonDistribution(name, it.version, Path(str(it.locate_file(""))).resolve()) for name, it in found if it]


def triton_folder() -> Path | None:
    """The entry of the path that has the module. What an uninstall leaves behind has no origin."""
    spec = find_spec("triton")
    return Path(spec.origin).parents[1].resolve() if spec and spec.origin else None


def triton_version() -> str | None:
    """Of the module that an import would find. Its distribution knows more, such as the commit."""
    if (folder := triton_folder()) is None:
        return None
    owners = [distribution for distribution in triton_distributions() if distribution.folder == folder]
    if len(owners) == 1:
        return owners[0].version
    with suppress(OSError):
        if stated := re.search(r"__version__ = ['\"](.+)['\"]", (folder / "triton" / "__init__.py").read_text()):
            return stated[1]
    return "unknown"


def is_interpreter_selected() -> bool:
    """As Triton reads the variable."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
