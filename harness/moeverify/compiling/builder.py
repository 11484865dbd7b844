"""The one way in which a case is compiled: in a child process that stands in for one architecture."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moeverify.cases.case import Case
from moeverify.errors import UsageError
from moeverify.execution.blame import finding_for
from moeverify.execution.checker import DEFAULT_SECONDS, survey_machine
from moeverify.execution.leases import pinning
from moeverify.execution.phases import Phase
from moeverify.execution.repro import program
from moeverify.execution.sandbox import Death, Sandbox
from moeverify.execution.triton_install import triton_version
from moeverify.outcome import Finding, Status
from moeverify.results.build import Build
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.machine import Machine
from moeverify.results.result import COMPILED, Result
from moeverify.results.stored import restored

_TASKS = "moeverify.compiling.building"


class Builder:
    def __init__(self, timeout: float | None = None) -> None:
        if triton_version() is None:
            raise UsageError("compiling needs Triton; install moeverify's extra `triton`")
        self._sandbox = Sandbox({**pinning(None), "TRITON_INTERPRET": "0"}, (f"{_TASKS}:warm_up", {}))
        self._timeout = timeout
        self._limits = {Phase.CALLING: timeout or DEFAULT_SECONDS, Phase.LOADING: max(timeout or 0, DEFAULT_SECONDS)}
        # What the living child stands in for, and the kernel that it has loaded.
        self._arch: str | None = None
        self._spec: str | None = None

    def close(self) -> None:
        self._sandbox.close()

    def survey(self) -> Machine:
        """It lists no GPU, since none is used."""
        self._replace_child()
        return survey_machine(self._sandbox)

    def describe(self, spec: str, archs: Sequence[str]) -> KernelInfo:
        """On the first architecture for which it can be imported."""
        for arch in archs:
            try:
                reply = self._run("describe", arch, spec=spec)
            except Finding as finding:
                reply = {"spec": spec, "load_failure": [finding.status.value, finding.message]}
            if "usage_error" in reply:
                raise UsageError(reply["usage_error"])
            if not reply["load_failure"]:
                break
        return restored(KernelInfo, reply)

    def build(self, kernel: KernelInfo, case: Case, arch: str) -> Result:
        """Always returns, whatever the kernel or the compiler does."""
        began = time.monotonic()
        try:
            if not kernel.load_failure and (obstacle := kernel.obstacle(case)):
                raise Finding(Status.UNSUPPORTED, obstacle)
            found = self._run("build", arch, spec=kernel.spec, case_id=case.id)
        except Finding as finding:
            found = {"status": finding.status, "message": finding.message}
        labels = {"arch": arch, "formats": arch, "evidence": COMPILED}
        result = restored(Result, {"case": case.id, "op": case.op, "kernel": kernel.name, **labels, **found})
        if result.status not in (Status.PASSED, Status.UNSUPPORTED):
            command = [*program(), "compile", "--case", case.id, "--kernel", kernel.spec, "--arch", arch]
            timeout = ["--timeout", f"{self._timeout:g}"] if self._timeout else []
            result = replace(result, repro=shlex.join(command + timeout))
        return replace(result, notes=_notes(result.builds, arch), seconds=round(time.monotonic() - began, 3))

    def _run(self, task: str, arch: str, spec: str, **arguments: Any) -> Any:
        if arch != self._arch or spec != self._spec:
            self._become(arch)
        self._spec = spec
        try:
            return self._sandbox.run(f"{_TASKS}:{task}", self._limits, arch=arch, spec=spec, **arguments)
        except Death as death:
            self._replace_child()
            raise finding_for(death) from None

    def _become(self, arch: str) -> None:
        self._replace_child()
        try:
            obstacle = self._sandbox.run(f"{_TASKS}:become", arch=arch)
        except Death as death:
            obstacle = finding_for(death).message
        if obstacle:
            raise Finding(Status.INVALID, f"Triton {triton_version()} can build nothing for {arch}: {obstacle}")
        self._arch = arch

    def _replace_child(self) -> None:
        self._sandbox.replace_child()
        self._arch = None


def _notes(builds: list[Build], arch: str) -> list[str]:
    flags = Counter(
        (build.name, flag, build.is_autotuned and not build.is_usable) for build in builds for flag in build.flags
    )
    passed_over = " under a config that the autotuner passes over"
    return [f"{name} on {arch}: {flag}{passed_over * is_passed_over}" for name, flag, is_passed_over in flags]
