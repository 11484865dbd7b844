"""A run: what was planned, on what, and the results so far."""

from collections import Counter
from dataclasses import dataclass, field

from moeverify.outcome import Status
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.machine import Machine
from moeverify.results.result import Result
from moeverify.results.timing import Ceilings


@dataclass
class Run:
    command: str
    started: str
    commit: str | None
    machine: Machine
    # By op.
    kernels: dict[str, KernelInfo]
    planned: list[str]
    # What a reader must know of the run as a whole, such as the accumulation model in use.
    remarks: list[str] = field(default_factory=list)
    finished: str | None = None
    results: list[Result] = field(default_factory=list)
    # Of a benchmark: each op's other kernels, and what the device was measured to reach.
    rivals: dict[str, list[KernelInfo]] = field(default_factory=dict)
    ceilings: Ceilings | None = None

    @property
    def counts(self) -> Counter[Status]:
        return Counter(result.status for result in self.results)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status.is_failure]

    @property
    def invalid(self) -> list[Result]:
        return [result for result in self.results if result.status is Status.INVALID]

    @property
    def missing(self) -> list[str]:
        done = {result.case for result in self.results}
        return [case for case in self.planned if case not in done]

    @property
    def gaps(self) -> list[str]:
        """Why the verdict is incomplete."""
        counted = ((len(self.invalid), "invalid"), (len(self.missing), "not run"))
        gaps = [f"{count} {what}" for count, what in counted if count]
        return gaps if self.counts[Status.PASSED] or self.failures else [*gaps, "nothing was judged"]

    @property
    def exit_status(self) -> int:
        return 1 if self.failures else 2 if self.gaps else 0

    @property
    def headline(self) -> str:
        word = ("PASSED", "FAILED", "INCOMPLETE")[self.exit_status]
        counts = [f"{self.counts[status]} {status}" for status in Status if self.counts[status] and status != "invalid"]
        return f"{word}: {', '.join([*counts, *self.gaps])}"
