"""The one way in which a case is compiled: in a child process that stands in for one architecture."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moeverify.architectures import ASSUMED
from moeverify.cases.case import Case
from moeverify.child.blame import finding_for
from moeverify.child.phases import Phase
from moeverify.child.requests import KernelRequest, Reply, Request
from moeverify.child.sandbox import Death, Sandbox
from moeverify.child.target import Target
from moeverify.errors import UsageError
from moeverify.machine.leases import pinning
from moeverify.machine.triton_install import triton_version
from moeverify.outcome import Finding, Status
from moeverify.records.build import Build
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.result import COMPILED, Result
from moeverify.runner.checker import DEFAULT_SECONDS, discover_machine
from moeverify.runner.repro import program

_BUILDING = "moeverify.compile.building"


@dataclass(frozen=True)
class WarmUpCompiler(Request[None]):
    served_by = f"{_BUILDING}:warm_up"


@dataclass(frozen=True)
class PoseAs(Request[None]):
    """From now on the child poses as this architecture. It raises a Finding if Triton cannot build for it."""

    served_by = f"{_BUILDING}:stand_in_for"

    arch: str


@dataclass(frozen=True)
class DescribeForBuild(KernelRequest[KernelInfo]):
    served_by = f"{_BUILDING}:describe"


@dataclass(frozen=True)
class Compile(KernelRequest[Result]):
    served_by = f"{_BUILDING}:build"

    case_id: str


class Builder:
    def __init__(self, timeout: float | None = None) -> None:
        if triton_version() is None:
            raise UsageError("compiling needs Triton; install moeverify's extra `triton`")
        self._sandbox = Sandbox({**pinning(None), "TRITON_INTERPRET": "0"}, WarmUpCompiler())
        self._timeout = timeout
        self._limits = {Phase.CALLING: timeout or DEFAULT_SECONDS, Phase.LOADING: max(timeout or 0, DEFAULT_SECONDS)}
        # What the living child stands in for.
        self._arch: str | None = None

    def close(self) -> None:
        self._sandbox.close()

    def discover(self) -> Machine:
        """It lists no GPU, since none is used."""
        self._replace_child()
        return discover_machine(self._sandbox)

    def describe(self, spec: str, archs: Sequence[str]) -> KernelInfo:
        """On the first architecture for which it can be imported."""
        for arch in archs:
            try:
                return self._run(DescribeForBuild(spec, _target(arch)))
            except Finding as finding:
                kernel = KernelInfo.unloadable(spec, finding)
        return kernel

    def build(self, kernel: KernelInfo, case: Case, arch: str) -> Result:
        """Always returns, whatever the kernel or the compiler does."""
        began = time.monotonic()
        try:
            if not kernel.load_failure and (obstacle := kernel.obstacle(case)):
                raise Finding(Status.UNSUPPORTED, obstacle)
            result = replace(self._run(Compile(kernel.spec, _target(arch), case.id)), kernel=kernel.name)
        except Finding as finding:
            result = _target(arch).result(case.id, kernel.name, finding.status).ended_by(finding)
        if result.status not in (Status.PASSED, Status.UNSUPPORTED):
            command = [*program(), "compile", "--case", case.id, "--kernel", kernel.spec, "--arch", arch]
            timeout = ["--timeout", f"{self._timeout:g}"] if self._timeout else []
            result = replace(result, repro=shlex.join(command + timeout))
        return replace(result, notes=_notes(result.builds, arch), seconds=round(time.monotonic() - began, 3))

    def _run(self, request: KernelRequest[Reply]) -> Reply:
        if request.target.arch != self._arch:
            self._become(request.target.arch)
        try:
            return self._sandbox.run(request, self._limits)
        except Death as death:
            self._replace_child()
            raise finding_for(death) from None

    def _become(self, arch: str) -> None:
        self._replace_child()
        try:
            self._sandbox.run(PoseAs(arch))
        except (Death, Finding) as error:
            obstacle = finding_for(error) if isinstance(error, Death) else error
            message = f"Triton {triton_version()} can build nothing for {arch}: {obstacle.message}"
            raise Finding(Status.INVALID, message) from None
        self._arch = arch

    def _replace_child(self) -> None:
        self._sandbox.replace_child()
        self._arch = None


def _target(arch: str) -> Target:
    return Target(arch, arch, COMPILED, 0, ASSUMED)


def _notes(builds: list[Build], arch: str) -> list[str]:
    flags = Counter(
        (build.name, flag, build.is_autotuned and not build.is_usable) for build in builds for flag in build.flags
    )
    passed_over = " under a config that the autotuner passes over"
    return [f"{name} on {arch}: {flag}{passed_over * is_passed_over}" for name, flag, is_passed_over in flags]
