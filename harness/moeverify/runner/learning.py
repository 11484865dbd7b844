"""Learning cases from a kernel's source. That is always done on a CPU, so that every machine learns the same ones."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from moeverify.cases.case import Case
from moeverify.child.phases import Phase
from moeverify.child.requests import ReadConditions, WarmUp
from moeverify.child.sandbox import Death, Sandbox
from moeverify.child.target import Conditions, Target
from moeverify.machine.leases import pinning
from moeverify.outcome import Finding
from moeverify.reach.search import OutOfCalls, Probe, with_learned_cases
from moeverify.reach.terms import Term
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.machine import Machine
from moeverify.suites import DEFAULT_SUITE, suite_for

_SECONDS_PER_CALL = 30.0
_MOST_DEATHS = 4


class Learner:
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


@contextmanager
def learner_for(sandbox: Sandbox, target: Target, machine: Machine, conditions: Conditions) -> Iterator[Learner]:
    """It borrows the sandbox of a target on a CPU, and otherwise starts one that sees no GPU."""
    if target.is_on_cpu:
        yield Learner(sandbox, target, conditions.timeout)
        return
    on_cpu = Target.on(machine, None, Conditions(target.formats, interpret=True))
    with closing(Sandbox(pinning(None), WarmUp(on_cpu))) as own:
        yield Learner(own, on_cpu, conditions.timeout)
