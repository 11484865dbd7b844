"""The one result in which every case ends."""

from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from typing import Any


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
    """Ends a case with this status."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


@dataclass(frozen=True)
class Accuracy:
    """The shares are errors divided by their limits."""

    elements: int
    wrong: int
    bound_share: float
    rms_share: float
    bias_share: float
    relative_l2: float

    def worse(self, other: "Accuracy | None") -> "Accuracy":
        if other is None:
            return self
        return Accuracy(*(max(getattr(self, item.name), getattr(other, item.name)) for item in fields(self)))


@dataclass(frozen=True)
class Timing:
    """Medians, in microseconds."""

    microseconds: float
    flops: int
    baseline: str
    baseline_microseconds: float | None

    @property
    def tflops(self) -> float:
        return self.flops / self.microseconds / 1e6


@dataclass(frozen=True)
class Result:
    case: str
    op: str
    kernel: str
    arch: str
    formats: str
    evidence: str
    status: Status
    message: str = ""
    repro: str | None = None
    seconds: float = 0.0
    accuracy: Accuracy | None = None
    timing: Timing | None = None
    notes: list[str] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)
    input_hashes: dict[str, str] = field(default_factory=dict)
    # On request: whether other projects' rules would have accepted the output that failed.
    accepted_by_peers: dict[str, bool] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "status": self.status.value}

    @staticmethod
    def from_json(row: dict[str, Any]) -> "Result":
        known = {item.name: row[item.name] for item in fields(Result) if row.get(item.name) is not None}
        for name, convert in (("accuracy", Accuracy), ("timing", Timing)):
            if name in known:
                known[name] = convert(**known[name])
        return Result(**{**known, "status": Status(row["status"])})
