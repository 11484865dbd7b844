"""One case and one kernel, ready to be checked alone, as often as wanted."""

from dataclasses import dataclass, replace

from moeverify.cases.case import Case
from moeverify.execution.checker import Checker
from moeverify.execution.conditions import Conditions
from moeverify.execution.requests import Extras, Request
from moeverify.execution.target import Target
from moeverify.outcome import Status
from moeverify.results.bundle import Bundle
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.machine import Machine
from moeverify.results.result import Result


@dataclass(frozen=True)
class JudgeCapture(Request[Result]):
    """The verdict on the output that a bundle holds. No kernel is run."""

    served_by = "moeverify.bundles.judging:judge_capture"

    path: str
    target: Target


@dataclass(frozen=True)
class Replay:
    checker: Checker
    machine: Machine
    conditions: Conditions
    kernel: KernelInfo
    case: Case
    after: list[Case]
    # Where the case came from, if not from an id.
    bundle: Bundle | None = None

    @property
    def capture(self) -> str | None:
        """The path of the bundle, if it holds tensors that stand in for the case's own."""
        return str(self.bundle.path.resolve()) if self.bundle and self.bundle.manifest.capture else None

    def result(self) -> Result:
        result = self.checker.replay(self.kernel, self.case, self.after, Extras(capture=self.capture))
        stored = self.bundle.manifest.input_hashes if self.bundle and not self.capture else {}
        comparable = self.bundle and self.bundle.manifest.formats == result.formats
        # The sorted arrays, and a gateless kernel's operands, also depend on what the kernel names.
        if comparable and stored.keys() == result.input_hashes.keys() and stored != result.input_hashes:
            names = ", ".join(name for name in stored if stored[name] != result.input_hashes[name])
            message = f"these inputs do not have the hashes that the bundle gives, so this is not its case: {names}"
            return replace(result, status=Status.INVALID, message=message, explanation=None)
        return result
