"""What a user may choose about how cases are checked."""

import math
from dataclasses import dataclass
from pathlib import Path

from moeverify.architectures import architecture
from moeverify.errors import UsageError
from moeverify.results.calibration import load_calibration


@dataclass(frozen=True)
class Conditions:
    # The architecture whose number formats are used. None means the GPU's own.
    arch: str | None = None
    timeout: float | None = None
    emulated: bool = False
    calibration: str | None = None
    # Use the interpreter even if there is a GPU.
    interpret: bool = False

    def __post_init__(self) -> None:
        if self.arch is not None:
            architecture(self.arch)
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout must be a positive number of seconds, not {self.timeout:g}")
        if self.calibration is not None:
            load_calibration(Path(self.calibration))
