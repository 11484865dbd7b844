"""The one way in which a case is checked: for pytest, the command line and the benchmark alike."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from moeverify.cases.case import FRESH_PROCESS_SEQUENCES, Case
from moeverify.errors import UsageError
from moeverify.execution.blame import finding_for
from moeverify.execution.conditions import Conditions
from moeverify.execution.leases import Lease, pinning
from moeverify.execution.phases import Phase
from moeverify.execution.repro import repro_command
from moeverify.execution.sandbox import Death, Sandbox
from moeverify.execution.target import Target
from moeverify.outcome import Finding, Status
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.machine import Machine
from moeverify.results.result import Result

DEFAULT_SECONDS = 120.0

# Some libraries build themselves when first imported.
_LEAST_LOADING_SECONDS = 20.0
_LEAST_SECONDS_AFTER_A_HANG = 10.0


def survey_machine(sandbox: Sandbox) -> Machine:
    try:
        return Machine.from_json(sandbox.run("moeverify.execution.survey:survey"))
    except Death as death:
        raise UsageError(f"cannot start torch: {finding_for(death).message}") from None
    finally:
        sandbox.replace_child()


def describe_kernel(sandbox: Sandbox, spec: str, target: Target, timeout: float | None) -> KernelInfo:
    try:
        reply = sandbox.run("moeverify.execution.checking:describe", _limits(timeout), spec=spec, target=asdict(target))
    except Death as death:
        finding = finding_for(death)
        return KernelInfo(spec, load_failure=[finding.status.value, finding.message])
    if "usage_error" in reply:
        raise UsageError(reply["usage_error"])
    return KernelInfo(**reply)


class Checker:
    """Holds a seat at a GPU, if there is one, and a child process to run kernels in."""

    def __init__(self, machine: Machine, conditions: Conditions) -> None:
        self._lease = Lease(machine.gpus) if machine.gpus else None
        gpu = self._lease.gpu if self._lease else None
        self.target = Target.on(machine, gpu, conditions)
        warm_up = ("moeverify.execution.checking:warm_up", {"target": asdict(self.target)})
        self.sandbox = Sandbox(pinning(gpu), warm_up)
        self._conditions, self._timeout = conditions, conditions.timeout
        self._has_hung: set[str] = set()

    def close(self) -> None:
        self.sandbox.close()
        if self._lease:
            self._lease.release()

    def describe(self, spec: str) -> KernelInfo:
        return describe_kernel(self.sandbox, spec, self.target, self._timeout)

    def check(self, kernel: KernelInfo, case: Case, timed: bool = False, ask_peers: bool = False) -> Result:
        """Always returns, whatever the kernel does. With `timed`, a kernel that passes is also timed."""
        began = time.monotonic()
        try:
            found = self._outcome(kernel, case, {"timed": timed, "ask_peers": ask_peers})
        except Finding as finding:
            found = {"status": finding.status, "message": finding.message}
        labels = {name: getattr(self.target, name) for name in ("arch", "formats", "evidence")}
        result = Result.from_json({"case": case.id, "op": case.op, "kernel": kernel.name, **labels, **found})
        if result.status not in (Status.PASSED, Status.UNSUPPORTED):
            result = replace(result, repro=repro_command(case, kernel.spec, self.target.formats, self._conditions))
        return replace(result, seconds=round(time.monotonic() - began, 3))

    def _outcome(self, kernel: KernelInfo, case: Case, extras: dict[str, bool]) -> dict[str, Any]:
        if kernel.load_failure:
            raise Finding(Status(kernel.load_failure[0]), kernel.load_failure[1])
        if obstacle := kernel.obstacle(case) or self.target.obstacle(case):
            raise Finding(Status.UNSUPPORTED, obstacle)
        if case.sequence in FRESH_PROCESS_SEQUENCES:
            self.sandbox.replace_child()
        try:
            found = self._attempt(kernel, case, extras, alone=extras["timed"])
            # Other cases may have held the memory that this one lacked.
            return self._attempt(kernel, case, extras, alone=True) if found["out_of_memory"] else found
        except Death as death:
            raise self._blamed(kernel, death) from None

    def _attempt(self, kernel: KernelInfo, case: Case, extras: dict[str, bool], alone: bool) -> dict[str, Any]:
        with self.reserved(math.inf if alone else self.target.memory_needed(case)):
            found: dict[str, Any] = self.sandbox.run(
                "moeverify.execution.checking:check",
                _limits(self._seconds_per_call(kernel)),
                spec=kernel.spec,
                case_id=case.id,
                target=asdict(self.target),
                **extras,
            )
            if found.pop("process_is_spent"):
                self.sandbox.replace_child()
        return found

    def reserved(self, memory: float) -> AbstractContextManager[None]:
        return self._lease.memory(memory) if self._lease else nullcontext()

    def _seconds_per_call(self, kernel: KernelInfo) -> float | None:
        """A kernel that has hung has failed already, so its other cases need not wait as long."""
        if self._timeout is None and kernel.spec in self._has_hung:
            return min(DEFAULT_SECONDS, max(_LEAST_SECONDS_AFTER_A_HANG, math.ceil(10 * self.sandbox.longest_call)))
        return self._timeout

    def _blamed(self, kernel: KernelInfo, death: Death) -> Finding:
        finding = finding_for(death)
        if finding.status is Status.TIMEOUT:
            self._has_hung.add(kernel.spec)
        return finding


def _limits(timeout: float | None) -> dict[Phase, float]:
    seconds = timeout or DEFAULT_SECONDS
    return {Phase.CALLING: seconds, Phase.LOADING: max(seconds, _LEAST_LOADING_SECONDS)}
