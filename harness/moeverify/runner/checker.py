"""The one way in which a case is checked: for pytest, the command line, the benchmark and the tuner alike."""

import math
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from moeverify.cases.case import FRESH_PROCESS_SEQUENCES, Case
from moeverify.child.blame import finding_for, kills_for_memory, may_be_from_outside
from moeverify.child.phases import Phase
from moeverify.child.requests import (
    EXPLAINED,
    VERDICT_ONLY,
    Check,
    Checked,
    Describe,
    DiscoverMachine,
    Extras,
    IsBlind,
    Reply,
    Request,
    WarmUp,
)
from moeverify.child.sandbox import Death, Sandbox
from moeverify.child.target import Conditions, Target
from moeverify.errors import UsageError
from moeverify.machine.leases import Lease, pinning
from moeverify.ops import parse_case
from moeverify.outcome import Cause, Finding, Status
from moeverify.records.branches import Branch
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.result import Result
from moeverify.records.sources import Source
from moeverify.runner.repro import program, repro_command
from moeverify.runner.second_opinions import (
    CompilersOpinion,
    held_against_interpreter,
    may_simulate_unasked,
    simulated_in_place,
)

DEFAULT_SECONDS = 120.0

SandboxMaker = Callable[[dict[str, str], WarmUp], Sandbox]

# Some libraries build themselves when first imported.
_LEAST_LOADING_SECONDS = 20.0
_LEAST_SECONDS_AFTER_HANGS = (10, 10, 5, 5, 2)
# Compiling is over when a call returns. A launch that then spins keeps the GPU from every other worker.
_SECONDS_TO_FINISH, _LEAST_FLOPS_A_SECOND = 15, 1e10
# The largest cases that a CPU is given take minutes there, even with a correct kernel.
_LEAST_STEPS_A_SECOND = 50
# Once so many failures have shown again in a fresh process, the rest are taken to do so too.
_FAILURES_TO_CONFIRM = 3
_MOST_EARLIER_CASES = 8


def discover_machine(sandbox: Sandbox) -> Machine:
    try:
        return sandbox.run(DiscoverMachine())
    except Death as death:
        raise UsageError(f"cannot start torch: {finding_for(death).message}\nTry `moeverify doctor`") from None
    finally:
        sandbox.replace_child()


def describe_kernel(sandbox: Sandbox, spec: str, target: Target, timeout: float | None) -> KernelInfo:
    try:
        return sandbox.run(Describe(spec, target), _limits(timeout))
    except Death as death:
        return KernelInfo.unloadable(spec, finding_for(death))
    except Finding as finding:
        return KernelInfo.unloadable(spec, finding)


class Checker:
    """Holds a seat at a GPU, if there is one, and a child process to run kernels in."""

    def __init__(self, machine: Machine, conditions: Conditions, sandbox: SandboxMaker = Sandbox) -> None:
        self._lease = Lease(machine.gpus) if machine.gpus and not conditions.simulate else None
        gpu = self._lease.gpu if self._lease else None
        self.target = Target.on(machine, gpu, conditions)
        self.sandbox = sandbox(pinning(gpu), WarmUp(self.target))
        self._machine, self._conditions = machine, conditions
        # By spec and config.
        self._hangs: Counter[tuple[str, str | None]] = Counter()
        self._failed_alone: Counter[tuple[str, Status]] = Counter()
        self._compilers_opinion = CompilersOpinion()
        # On a CPU: the checker with the other tool. Its process starts only when first needed.
        self._other_tool: Checker | None = None
        self._is_other_tool = False
        # By spec: what a result has listed already.
        self._listed: defaultdict[str, set[Source | Branch]] = defaultdict(set)

    def close(self) -> None:
        self._compilers_opinion.close()
        if self._other_tool:
            self._other_tool.close()
        self.sandbox.close()
        if self._lease:
            self._lease.release()

    def describe(self, spec: str) -> KernelInfo:
        return describe_kernel(self.sandbox, spec, self.target, self._conditions.timeout)

    def check(self, kernel: KernelInfo, case: Case, ask_peers: bool = False) -> Result:
        """Always returns, whatever the kernel does."""
        began = time.monotonic()
        fresh = case.sequence in FRESH_PROCESS_SEQUENCES
        served = [] if fresh else list(self.sandbox.history)
        result = self._result(kernel, case, Extras(ask_peers=ask_peers, follows=True))
        if self._is_for_simulator(result, case):
            return simulated_in_place(result, self._other().check(kernel, case, ask_peers))
        after: list[Case] = []
        may_need_history = result.status.is_failure and result.status is not Status.TIMEOUT
        if may_need_history and (earlier := _cases_in(served, kernel)):
            result, after = self._traced(kernel, case, result, earlier)
        result = self._with_interpreters_opinion(result, kernel, case, after)
        if result.status not in (Status.PASSED, Status.UNSUPPORTED):
            result = replace(
                result, repro=repro_command(case, kernel.spec, self.target.formats, self._conditions, after)
            )
        return self._with_new_sources(kernel, replace(result, seconds=round(time.monotonic() - began, 3)))

    def replay(self, kernel: KernelInfo, case: Case, after: Sequence[Case] = (), extras: Extras = EXPLAINED) -> Result:
        """Check the case once, after those others, in the process as it is."""
        result = self._with_new_sources(kernel, self._result_after(kernel, case, after, extras))
        if self._is_for_simulator(result, case):
            return simulated_in_place(result, self._other().replay(kernel, case, after, extras))
        if extras.causes:
            result = self._with_interpreters_opinion(result, kernel, case, after, extras)
        return replace(result, repro=repro_command(case, kernel.spec, self.target.formats, self._conditions, after))

    def is_blind(self, kernel: KernelInfo, case: Case) -> bool:
        return self.run(IsBlind(kernel.spec, self.target, case.id))

    def run(self, request: Request[Reply]) -> Reply:
        """Work of the harness's own, whose failure is no kernel's."""
        try:
            return self.sandbox.run(request)
        except Death as death:
            raise UsageError(finding_for(death).message) from None
        except Finding as finding:
            raise UsageError(finding.message) from None

    def alone(self, request: Request[Reply]) -> Reply:
        """Work that may run a user's code, with the GPU to itself. A death is raised as a Finding."""
        try:
            with self.reserved(math.inf):
                return self.sandbox.run(request, _limits(self._conditions.timeout))
        except Death as death:
            raise finding_for(death) from None

    def command(self, name: str, kernel: KernelInfo, case: Case, *more: str) -> str:
        """For a failure that `repro` would not show."""
        timeout, calibration = self._conditions.timeout, self._conditions.calibration
        options = [
            *(("--timeout", f"{timeout:g}") if timeout else ()),
            *(("--calibration", calibration) if calibration else ()),
        ]
        return shlex.join([*program(), name, "--case", case.id, "--kernel", kernel.spec, *more, *options])

    def _is_for_simulator(self, result: Result, case: Case) -> bool:
        is_too_large = self.target.obstacle(case) is not None
        return result.lacked_gpu and may_simulate_unasked(self.target, self._conditions) and not is_too_large

    def _with_interpreters_opinion(
        self, result: Result, kernel: KernelInfo, case: Case, after: Sequence[Case], extras: Extras = VERDICT_ONLY
    ) -> Result:
        if not (self.target.is_simulated and result.status.is_failure) or self._is_other_tool or kernel.load_failure:
            return result
        return held_against_interpreter(result, self._other().replay(kernel, case, after, replace(extras, causes=())))

    def _other(self) -> "Checker":
        if self._other_tool is None:
            simulate = self.target.is_interpreted
            conditions = replace(self._conditions, interpret=not simulate, simulate=simulate)
            self._other_tool = Checker(replace(self._machine, gpus=[]), conditions)
            self._other_tool._is_other_tool = True
        return self._other_tool

    def _traced(
        self, kernel: KernelInfo, case: Case, failure: Result, earlier: list[Case]
    ) -> tuple[Result, list[Case]]:
        """A kernel can keep state between calls. Find which earlier cases a fresh process needs to fail too."""
        kind = (kernel.spec, failure.status)
        if self._failed_alone[kind] >= _FAILURES_TO_CONFIRM:
            return failure, []
        first_and_latest = list(dict.fromkeys([earlier[0], *earlier[-_MOST_EARLIER_CASES:]]))
        for after in ([], earlier[-1:], earlier[:1], first_and_latest)[: 4 if len(earlier) > 1 else 2]:
            self.sandbox.replace_child()
            if self._result_after(kernel, case, after, VERDICT_ONLY).status.is_failure:
                self._failed_alone[kind] += not after
                remark = "It passes alone: the kernel keeps state from earlier calls, or fails only sometimes."
                return (_with_doubt(failure, remark) if after else failure), after
        remark = "It passed when tried again: it fails only sometimes, or only after many calls."
        return _with_doubt(failure, remark), []

    def _with_new_sources(self, kernel: KernelInfo, result: Result) -> Result:
        """A result with no verdict may be thrown away and tried again, so it lists none."""
        if result.status is Status.INVALID:
            return replace(result, sources=[], branches=[])
        listed = self._listed[kernel.spec]
        listed.update(kernel.sources)
        sources = [source for source in result.sources if source not in listed]
        branches = [branch for branch in result.branches if branch not in listed]
        listed.update(sources, branches)
        return replace(result, sources=sources, branches=branches)

    def _result_after(self, kernel: KernelInfo, case: Case, after: Sequence[Case], extras: Extras) -> Result:
        for earlier in after:
            self._result(kernel, earlier, VERDICT_ONLY)
        return self._result(kernel, case, extras)

    def _result(self, kernel: KernelInfo, case: Case, extras: Extras) -> Result:
        try:
            checked = self._checked(kernel, case, extras)
        except Finding as finding:
            return self.target.result(case.id, kernel.name, finding.status).ended_by(finding)
        result = replace(checked.result, kernel=kernel.name)
        if not checked.raised_in_interpreter:
            return result
        return self._compilers_opinion.on(result, kernel, parse_case(checked.raised_in_interpreter))

    def _checked(self, kernel: KernelInfo, case: Case, extras: Extras) -> Checked:
        kernel.require_loaded()
        if obstacle := kernel.obstacle(case) or self.target.obstacle(case):
            raise Finding(Status.UNSUPPORTED, obstacle)
        if case.sequence in FRESH_PROCESS_SEQUENCES:
            self.sandbox.replace_child()
        try:
            checked = self._attempt(kernel, case, extras, alone=False)
            if not checked.ran_out_of_memory:
                return checked
        except Death as death:
            if not may_be_from_outside(death):
                raise self._blamed(kernel, extras.config, death) from None
        # Other cases may have held the memory that this one lacked, and a signal may not have been meant for it.
        kills = kills_for_memory()
        try:
            return self._attempt(kernel, case, extras, alone=True)
        except Death as death:
            if may_be_from_outside(death) and kills_for_memory() > kills:
                raise Finding(Status.INVALID, "out of memory: the operating system killed the process") from None
            raise self._blamed(kernel, extras.config, death) from None

    def _attempt(self, kernel: KernelInfo, case: Case, extras: Extras, alone: bool) -> Checked:
        limits = _limits(extras.seconds or self._seconds_per_call(kernel, case, extras.config))
        if self._conditions.timeout is None and not self._conditions.emulated:
            enough = math.ceil(_SECONDS_TO_FINISH + case.cost().flops / _LEAST_FLOPS_A_SECOND)
            limits[Phase.FINISHING] = min(limits[Phase.FINISHING], enough)
        with self.reserved(math.inf if alone else self.target.memory_needed(case)):
            checked = self.sandbox.run(Check(kernel.spec, self.target, case.id, extras), limits)
            if checked.process_is_spent:
                self.sandbox.replace_child()
        return checked

    def reserved(self, memory: float) -> AbstractContextManager[None]:
        return self._lease.memory(memory) if self._lease else nullcontext()

    def usual_seconds(self, case: Case) -> float:
        """How long a call may take before it counts as a hang."""
        for_size = case.cost().steps // _LEAST_STEPS_A_SECOND if self.target.is_on_cpu else 0
        return self._conditions.timeout or DEFAULT_SECONDS + for_size

    def _seconds_per_call(self, kernel: KernelInfo, case: Case, config: str | None) -> float:
        """A kernel that has hung has failed already, so its other cases need not wait as long."""
        hangs = self._hangs[kernel.spec, config]
        if self._conditions.timeout is not None or not hangs:
            return self.usual_seconds(case)
        least = _LEAST_SECONDS_AFTER_HANGS[min(hangs, len(_LEAST_SECONDS_AFTER_HANGS)) - 1]
        return min(DEFAULT_SECONDS, max(least, math.ceil(5 * self.sandbox.longest_call)))

    def _blamed(self, kernel: KernelInfo, config: str | None, death: Death) -> Finding:
        finding = finding_for(death)
        self._hangs[kernel.spec, config] += finding.status is Status.TIMEOUT
        return finding


def _with_doubt(failure: Result, remark: str) -> Result:
    """Routing that is left from an earlier case can look like a rule for taking one expert for another."""
    message, explanation = f"{failure.message}\n{remark}", failure.explanation
    if explanation and explanation.cause == Cause.WRONG_EXPERT:
        message = message.replace(f"cause: {explanation.cause}", f"may be {explanation.cause}")
        explanation = replace(explanation, cause=None)
    return replace(failure, message=message, explanation=explanation)


def _cases_in(requests: list[Request[Any]], kernel: KernelInfo) -> list[Case]:
    return [parse_case(one.case_id) for one in requests if isinstance(one, Check) and one.spec == kernel.spec]


def _limits(timeout: float | None) -> dict[Phase, float]:
    seconds = timeout or DEFAULT_SECONDS
    return {Phase.CALLING: seconds, Phase.FINISHING: seconds, Phase.LOADING: max(seconds, _LEAST_LOADING_SECONDS)}
