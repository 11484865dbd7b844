"""Learning cases from a kernel's source. That is always done on a CPU, so that every machine learns the same ones."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue

from moeverify.cases.case import Case
from moeverify.child.phases import Phase
from moeverify.child.requests import ReadConditions, WarmUp
from moeverify.child.sandbox import Death, Sandbox
from moeverify.child.target import Conditions, Target
from moeverify.machine.leases import pinning, worker_count
from moeverify.outcome import Finding
from moeverify.reach.search import OutOfCalls, Probe, with_learned_cases
from moeverify.reach.terms import Term
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.suites import DEFAULT_SUITE, suite_for

_SECONDS_PER_CALL = 30.0
_MOST_DEATHS = 4


class _Learner:
    def __init__(self, sandbox: Sandbox, target: Target, timeout: float | None) -> None:
        self._sandbox, self._target = sandbox, target
        self._limits = dict.fromkeys((Phase.CALLING, Phase.LOADING), timeout or _SECONDS_PER_CALL)

    def taught_by(self, kernel: KernelInfo, op: str) -> KernelInfo:
        """The kernel, with the cases that its source calls for."""
        deaths: list[Death] = []

        def call(case: Case) -> Probe:
            if len(deaths) >= _MOST_DEATHS or any(death.exit_code is None for death in deaths):
                raise OutOfCalls
            try:
                found = self._sandbox.run(ReadConditions(kernel.spec, self._target, case.id), self._limits)
            except Death as death:
                deaths.append(death)
                return Probe(is_fatal=True)
            except Finding:  # It cannot be imported without a GPU.
                raise OutOfCalls from None
            tests, divisions = (
                {place: Term.from_text(term) for place, term in terms.items()}
                for terms in (found.tests, found.divisions)
            )
            return Probe(tests, divisions, found.refusal, found.shows_source)

        if kernel.load_failure or not (fixed := suite_for(DEFAULT_SUITE, op, replace(kernel, shows_source=True))):
            return kernel
        self._sandbox.replace_child()
        try:
            return with_learned_cases(kernel, fixed, call)
        finally:
            self._sandbox.replace_child()


def taught(
    kernels: Sequence[tuple[str, KernelInfo]],
    sandbox: Sandbox,
    target: Target,
    machine: Machine,
    conditions: Conditions,
) -> list[KernelInfo]:
    """Each is given with its op. The sandbox is borrowed if its target is on a CPU, and the others see no GPU."""
    on_cpu = target if target.is_on_cpu else Target.on(machine, None, Conditions(target.formats, interpret=True))
    count = max(1, min(len(kernels), worker_count(replace(machine, gpus=[]))))
    idle: SimpleQueue[Sandbox] = SimpleQueue()

    def learn(op: str, kernel: KernelInfo) -> KernelInfo:
        own = idle.get()
        try:
            return _Learner(own, on_cpu, conditions.timeout).taught_by(kernel, op)
        finally:
            idle.put(own)

    with ExitStack() as held:
        for number in range(count):
            is_borrowed = target.is_on_cpu and not number
            idle.put(sandbox if is_borrowed else held.enter_context(closing(Sandbox(pinning(None), WarmUp(on_cpu)))))
        # Its threads are daemons, so an interrupt does not wait for them.
        return held.enter_context(ThreadPool(count)).starmap(learn, kernels, chunksize=1)
