"""From what a user typed, an id or a bundle, to one case and one kernel that can be checked alone, again and again."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from moeverify.cases.case import Case
from moeverify.child.foreground import Foreground
from moeverify.child.requests import Extras, Request
from moeverify.child.target import Conditions, Target
from moeverify.errors import UsageError
from moeverify.ops import op_names, parse_case
from moeverify.outcome import Status
from moeverify.records.bundle import Bundle
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.result import INTERPRETED, SIMULATED, Result
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner
from moeverify.runner.selection import Selection
from moeverify.simulator.chips import CHIPS
from moeverify.suites import built_in_kernel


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


def bundle_named(subject: str) -> Bundle | None:
    """None if it is meant as an id."""
    looks_like_path = subject.endswith(".zip") or "/" in subject or ("." in subject and "=" not in subject)
    if subject in op_names() or not (looks_like_path or os.path.exists(subject)):  # noqa: PTH110
        return None
    bundle = Bundle.open(Path(subject))
    bundle.check_files()
    return bundle


@contextmanager
def replaying(
    subject: str | Bundle,
    spec: str | None,
    after: Sequence[str],
    conditions: Conditions,
    in_foreground: bool = False,
) -> Iterator[Replay]:
    bundle = subject if isinstance(subject, Bundle) else None
    if bundle:
        manifest = bundle.manifest
        if manifest.case is None:
            raise UsageError(judged_capture(bundle, conditions).message)
        if spec is None and manifest.kernel != built_in_kernel(parse_case(manifest.case).op):
            raise UsageError(
                f"{bundle.path} was made with {manifest.kernel!r}. A bundle never runs code that you have not named, "
                "so name the kernel with --kernel"
            )
        subject, after = manifest.case, after or manifest.after
        conditions = replace(conditions, arch=conditions.arch or manifest.formats or manifest.arch)
        if manifest.evidence == SIMULATED and not conditions.interpret and conditions.arch in CHIPS:
            conditions = replace(conditions, simulate=True)
    selection = Selection(case_ids=[*after, str(subject)])
    selection.check()
    *earlier, case = selection.named_cases()
    if stray := [other for other in earlier if other.op != case.op]:
        raise UsageError(f"--after {stray[0]} is not a case of {case.op}")
    with closing(Planner(conditions)) as planner:
        kernel = planner.plan([] if spec is None else [spec], selection).kernels[case.op]
        with closing(
            Checker(planner.machine, conditions, Foreground) if in_foreground else planner.checker()
        ) as checker:
            yield Replay(checker, planner.machine, conditions, kernel, case, earlier, bundle)


def judged_capture(bundle: Bundle, conditions: Conditions) -> Result:
    """Of the output that was captured. No kernel is run."""
    with closing(Planner(conditions)) as planner, closing(planner.checker()) as checker:
        return checker.run(JudgeCapture(str(bundle.path), checker.target))


def in_interpreter(replay: Replay) -> Result:
    """The same case, under the same number formats, on the CPU."""
    conditions = replace(replay.conditions, arch=replay.checker.target.formats, calibration=None, interpret=True)
    with closing(Checker(replace(replay.machine, gpus=[]), conditions)) as checker:
        return checker.replay(checker.describe(replay.kernel.spec), replay.case, replay.after)


def interpreter_remark(result: Result, found_on: str | None = None) -> str | None:
    """What a replay on the CPU does not show, if it did not fail."""
    if result.evidence != INTERPRETED or result.status.is_failure:
        return None
    if result.status is not Status.PASSED:
        return "The interpreter gave no verdict on this case."
    opening = (
        f"The failure that was found on {found_on} does" if found_on else "If this failed on a GPU, that failure does"
    )
    return (
        f"{opening} not show in the interpreter. That does not clear the kernel: the interpreter has no compiler, "
        "matrix cores, streams or concurrent programs. For a gfx architecture, --simulate has the first two."
    )
