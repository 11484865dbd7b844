"""The one result in which every case ends."""

from dataclasses import asdict, dataclass, field
from typing import Any

from moeverify.outcome import Accuracy, Status
from moeverify.results.build import Build
from moeverify.results.explanation import Explanation
from moeverify.results.part import Label
from moeverify.results.timing import Timing

# In place of evidence, for an output that a user computed.
GIVEN = "given"
# The evidence of a kernel that was built and never run. `passed` then says nothing of its numerics.
COMPILED = "compiled"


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
    # Which call failed. The message begins with it.
    call: str = ""
    explanation: Explanation | None = None
    seconds: float = 0.0
    accuracy: Accuracy | None = None
    timing: Timing | None = None
    notes: list[str] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)
    input_hashes: dict[str, str] = field(default_factory=dict)
    # On request: whether other projects' rules would have accepted the output that failed.
    accepted_by_peers: dict[str, bool] = field(default_factory=dict)
    # Of a compiled result: one for each launch.
    builds: list[Build] = field(default_factory=list)

    @property
    def label(self) -> Label:
        return Label(self.arch, self.formats, self.evidence)

    @property
    def is_only_built(self) -> bool:
        return self.evidence == COMPILED and self.status is Status.PASSED

    @property
    def cause(self) -> str | None:
        return self.explanation.cause if self.explanation else None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "status": self.status.value, "cause": self.cause}
