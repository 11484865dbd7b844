"""How a case can end, and how accurate its output was."""

from dataclasses import dataclass, fields
from enum import StrEnum

# An interpreted case that is unsupported with these words in its message would have had a verdict on a GPU.
REFUSING_CONFIG = "The case was refused by config "
NEEDS_GPU = "needs a GPU"


class Status(StrEnum):
    PASSED = "passed"
    MISMATCH = "mismatch"
    MEMORY = "memory"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    ERROR = "error"
    UNSUPPORTED = "unsupported"
    INVALID = "invalid"

    @property
    def is_failure(self) -> bool:
        """Whether the kernel is at fault."""
        return self not in (Status.PASSED, Status.UNSUPPORTED, Status.INVALID)


class Finding(Exception):
    """Ends a case with this status. `call` says which of its calls showed it."""

    def __init__(self, status: Status, message: str, call: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.status, self.message, self.call, self.traceback = status, message, call, traceback


@dataclass(frozen=True)
class Accuracy:
    """The shares are errors divided by their limits."""

    elements: int
    wrong: int
    bound_share: float
    rms_share: float
    bias_share: float
    relative_l2: float
    # For an op that quantises on its way: the relative L2 by which that alone moves the reference.
    quantization_loss: float | None = None

    def worse(self, other: "Accuracy | None") -> "Accuracy":
        if other is None:
            return self
        pairs = ((getattr(self, item.name), getattr(other, item.name)) for item in fields(self))
        return Accuracy(*(theirs if mine is None else max(mine, theirs or mine) for mine, theirs in pairs))
