"""The requests that a compiling child serves. The first names its architecture, and it serves no other."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch

from moeverify.architectures import Architecture, architecture
from moeverify.cases.case import Case
from moeverify.child.checking import finding_of, loaded
from moeverify.child.exceptions import finding_for_exception, summary
from moeverify.child.kernel_state import state_of
from moeverify.child.loading import LoadedKernel, declared_configs
from moeverify.child.phases import Phase, users_code
from moeverify.child.target import Target
from moeverify.compile import launches, probe
from moeverify.compile.builder import Compile, DescribeForBuild, PoseAs, WarmUpCompiler
from moeverify.compile.launches import Capture, capturing
from moeverify.compile.operands import Blanks, BlanksOnGpu, staged_arguments
from moeverify.hooks.absent_gpu import pose_as
from moeverify.ops import parse_case
from moeverify.outcome import Finding, Status
from moeverify.records.build import Build, Flag
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import Result
from moeverify.routing import ROUTING


def warm_up(_: WarmUpCompiler) -> None:
    launches.install()
    torch.empty(1, device="meta").add(1)  # The first such call imports much of torch.


def stand_in_for(request: PoseAs) -> None:
    pose_as(architecture(request.arch))
    try:
        with capturing(Capture(architecture(request.arch))):
            probe.launch()
    except Exception as error:
        raise Finding(Status.INVALID, summary(error)) from None


def describe(request: DescribeForBuild) -> KernelInfo:
    return _loaded(request.spec, request.target).info()


def build(request: Compile) -> Result:
    spec, target = request.spec, request.target
    builds: list[Build] = []
    try:
        findings = list(
            _build_all(_loaded(spec, target), parse_case(request.case_id), architecture(target.arch), builds)
        )
    except Exception as error:
        findings = [finding_of(error)]
    # As in a run, a failure under any config outweighs a refusal under another.
    worst = max(findings, key=lambda f: (f.status.is_failure, f.status is Status.INVALID), default=None)
    result = replace(target.result(request.case_id, spec, Status.PASSED), builds=list(_told_apart(builds)))
    return result.ended_by(worst) if worst else result


def _loaded(spec: str, target: Target) -> LoadedKernel:
    # The sandbox replaces a child that has died or served another kernel, and says nothing.
    pose_as(architecture(target.arch))
    with _without_gpu(Capture(architecture(target.arch))):
        return loaded(spec, target)


def _build_all(kernel: LoadedKernel, case: Case, target: Architecture, builds: list[Build]) -> Iterator[Finding]:
    kernel = kernel.for_case(case)
    presented, arguments = staged_arguments(kernel, case, target)
    if (supports := kernel.declaration.supports) and not _call(kernel, partial(supports, presented), Capture(target)):
        raise Finding(Status.UNSUPPORTED, "outside the cases that the kernel declares")
    addresses = {
        name: value.untyped_storage().data_ptr() for name, value in arguments.items() if torch.is_tensor(value)
    }
    inputs, routing = set(addresses.values()), {addresses[name] for name in ROUTING if name in addresses}
    sizes = (False, True) if target.is_amd and not set(case.operands) <= set(ROUTING) else (False,)
    configs = {text: {"config": config} for text, config in declared_configs(kernel).items()}
    for text, config in configs.items() or [("", {})]:
        # One for both sizes, so that a launch which the size does not change is listed once.
        capture = Capture(target, inputs, routing)
        try:
            for capture.over_2gib in sizes:
                _call(kernel, partial(kernel, {**arguments, **config}), capture)
                if not capture.builds:
                    raise Finding(Status.UNSUPPORTED, "it launches no Triton kernel, so there is nothing to compile")
            if not any(found.is_usable for found in capture.builds.values()):
                raise Finding(Status.ERROR, "it caught the error of each of its launches, none of which can run")
        except Finding as finding:
            yield _with_variant(finding, text, capture.over_2gib)
        builds += (replace(found, declared_config=text or None) for found in _flagged(capture, case))


def _call(kernel: LoadedKernel, call: Callable[[], object], capture: Capture) -> object:
    """Each new launch that builds restarts the deadline, since an autotuner may have hundreds."""
    with ExitStack() as deadline:

        def restart() -> None:
            deadline.close()
            deadline.enter_context(users_code(Phase.CALLING))

        capture.on_progress = restart
        restart()
        try:
            with state_of(kernel.spec), _without_gpu(capture):
                return call()
        except BaseException as error:
            raise _finding_for(error, capture) from None


@contextmanager
def _without_gpu(capture: Capture) -> Iterator[None]:
    with capturing(capture), Blanks(), BlanksOnGpu():  # type: ignore[no-untyped-call]
        yield


def _finding_for(error: BaseException, capture: Capture) -> Finding:
    """Triton's own errors name neither the launch nor the architecture."""
    finding, launch = finding_for_exception(error, interpreted=True), capture.errors.get(error)
    if launch is None or not finding.status.is_failure:
        return finding
    needs = f"needs {launch.lds} bytes of LDS, but {capture.architecture.name} allows {launch.lds_limit}"
    cause = f"does not build: {summary(error)}" if launch.error else needs
    return Finding(Status.ERROR, f"{launch.name} {cause}\nwith {launch.config}")


def _with_variant(finding: Finding, config: str, over_2gib: bool) -> Finding:
    details = ([f"under config {config}"] if config else []) + (["on tensors over 2 GiB"] if over_2gib else [])
    return Finding(finding.status, "\n".join([finding.message, *details])) if finding.status.is_failure else finding


def _flagged(capture: Capture, case: Case) -> list[Build]:
    """A product written without `tl.dot` shows only in that no launch has a matrix instruction."""
    builds = list(capture.builds.values())
    if not case.formats or any(b.matrix_instructions or b.error or Flag.NO_MATRIX in b.flags for b in builds):
        return builds
    return [replace(found, flags=[*found.flags, Flag.NO_MATRIX.value]) for found in builds]


def _told_apart(builds: list[Build]) -> Iterator[Build]:
    """Launches may differ only in the types or the alignment of their arguments."""
    seen: Counter[object] = Counter()
    for found in builds:
        seen[found.key] += 1
        yield found if seen[found.key] == 1 else replace(found, config=f"{found.config} #{seen[found.key]}")
