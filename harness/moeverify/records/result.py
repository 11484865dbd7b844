"""The one result in which every case ends, with the explanation of a wrong output."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moeverify.outcome import NEEDS_GPU, Accuracy, Finding, Status
from moeverify.records.branches import Branch
from moeverify.records.build import Build
from moeverify.records.part import Label
from moeverify.records.sources import Source
from moeverify.records.timing import Timing
from moeverify.records.work import Work

INTERPRETED = "interpreted"
# The evidence of a kernel whose compiled code was executed on a CPU.
SIMULATED = "simulated"
# In place of evidence, for an output that a user computed.
GIVEN = "given"
# The evidence of a kernel that was built and never run. `passed` then says nothing of its numerics.
COMPILED = "compiled"


@dataclass(frozen=True)
class Element:
    """The numbers are text, since JSON has no NaN."""

    place: str
    expected: str
    actual: str
    allowed: str
    bound_share: str


@dataclass(frozen=True)
class HeatMap:
    """The output as a matrix, in at most 32 x 64 cells of one character each.

    A space is not judged, `.` is right, and `n` holds a wrong NaN or Inf. A digit d is a finite error of about
    4**d times its bound, at worst.
    """

    row_axis: str
    rows: int
    column_axis: str
    columns: int
    cells: list[str]


@dataclass(frozen=True)
class Explanation:
    # Named only if the output fits it and tells it from every other.
    cause: str | None
    # For each cause that fits, what the kernel would have to be doing.
    fits: dict[str, str]
    # Along each axis, such as expert or sorted block, where the errors are.
    places: dict[str, str]
    worst: list[Element]
    heat_map: HeatMap
    # What was shown of the errors, if no cause is named.
    facts: list[str] = field(default_factory=list)

    def appended_to(self, message: str) -> str:
        word = "cause:" if self.cause else "may be"
        fits = (f"{word} {cause}: {description}" for cause, description in self.fits.items())
        return "\n".join([message, *fits, *self.facts])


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
    # Of the exception, if the kernel raised one.
    traceback: str = ""
    # Whether it passed on an answer that is zero by design: one that is empty, or has no route.
    answer_is_zero: bool = False
    # The files that the kernel loaded when called. Each is listed once by each worker, not with every result.
    sources: list[Source] = field(default_factory=list)
    # Of a simulated result: one for each declared config.
    work: list[Work] = field(default_factory=list)
    # Whether it was simulated unasked, because the interpreter could not run it.
    replaces_interpreted: bool = False
    # By file, the points of the branches that it took.
    taken: dict[str, list[int]] = field(default_factory=dict)
    # All those of the functions that it entered, each listed once by each worker.
    branches: list[Branch] = field(default_factory=list)
    # Of its first call. Two kernels' outputs may be compared by their digests if their references' digests agree.
    output_digest: str | None = None
    reference_digest: str | None = None

    @property
    def label(self) -> Label:
        return Label(self.arch, self.formats, self.evidence)

    @property
    def planned_label(self) -> Label:
        """The label under which its run owed a result."""
        return self.label._replace(evidence=INTERPRETED) if self.replaces_interpreted else self.label

    @property
    def is_only_built(self) -> bool:
        return self.evidence == COMPILED and self.status is Status.PASSED

    @property
    def has_verdict(self) -> bool:
        return self.status is Status.PASSED or self.status.is_failure

    @property
    def judges_kernel(self) -> bool:
        """A pass on an answer of zero does not count, since a stub would pass too."""
        return self.has_verdict and not self.answer_is_zero

    @property
    def lacked_gpu(self) -> bool:
        is_on_cpu = self.evidence in (INTERPRETED, SIMULATED)
        return self.status is Status.UNSUPPORTED and is_on_cpu and NEEDS_GPU in self.message

    @property
    def is_refusal(self) -> bool:
        """Unsupported for any reason but the lack of a GPU, which is nobody's choice."""
        return self.status is Status.UNSUPPORTED and not self.lacked_gpu

    @property
    def cause(self) -> str | None:
        return self.explanation.cause if self.explanation else None

    def ended_by(self, finding: Finding) -> "Result":
        message = f"{finding.call}: {finding.message}" if finding.call else finding.message
        return replace(self, status=finding.status, message=message, call=finding.call, traceback=finding.traceback)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "status": self.status.value, "cause": self.cause}
