"""A benchmark: which kernels meet on which cases, and what a worker does with one case."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from moeverify.bench.timer import Entrant, Pace, Timer, contender_count, fields_of
from moeverify.cases.case import Case
from moeverify.child.requests import ListConfigs
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.outcome import Finding, Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import Result
from moeverify.records.stored import restored
from moeverify.records.timing import Timing
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner, RunPlan
from moeverify.runner.selection import Selection

_ROUTINGS = ("uniform", "skewed")


@dataclass(frozen=True)
class Benchmark:
    # By op, and then by the name in their results.
    kernels: dict[str, dict[str, KernelInfo]]
    pace: Pace

    @staticmethod
    def of(planner: Planner, specs: Sequence[str], ops: Sequence[str], pace: Pace) -> "Benchmark":
        if twice := [spec for spec, count in Counter(specs).items() if count > 1]:
            raise UsageError(f"--kernel {twice[0]} is given twice")
        given: Sequence[str | None] = specs or [None]
        pairs = [pair for spec in given for pair in planner.kernels(spec, ops).items()]
        # A kernel that did not load cannot tell its op, so it fails on the cases of those that did.
        timed = [op for op, kernel in pairs if not kernel.load_failure] or [op for op, _ in pairs]
        return Benchmark({op: _by_name([kernel for of, kernel in pairs if of == op]) for op in timed}, pace)

    @staticmethod
    def from_json(row: dict[str, Any]) -> "Benchmark":
        return restored(Benchmark, row)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def plan(self, planner: Planner, selection: Selection, routings: Sequence[str]) -> RunPlan:
        """The plan names each op's first kernel. A case that the user named keeps its routing, unless one is given."""
        firsts = {op: next(iter(named.values())) for op, named in self.kernels.items()}
        cases = []
        for case in selected_cases(selection, {op: list(named.values()) for op, named in self.kernels.items()}):
            chosen = routings or ([case.routing] if case in selection.named_cases() else _ROUTINGS)
            cases += _routed(case, chosen)
        caveats = [
            f"{name}: {caveat}"
            for op, named in self.kernels.items()
            for name, kernel in list(named.items())[1:]
            for caveat in kernel.caveats(op)
        ]
        remarks = [*caveats, *planner.target.remarks, *selection.remarks]
        return RunPlan(planner.machine, planner.conditions, firsts, [case.id for case in dict.fromkeys(cases)], remarks)

    def with_ceilings(self, checker: Checker) -> "Benchmark":
        return replace(self, pace=replace(self.pace, ceilings=Timer(checker, self.pace).ceilings()))

    def results(self, checker: Checker, case: Case) -> list[Result]:
        """One for each kernel of the case's op."""
        kernels = self.kernels[case.op]
        results = {name: checker.check(kernel, case) for name, kernel in kernels.items()}
        passed = [name for name, result in results.items() if result.status is Status.PASSED]
        heats = {name: self._fastest_config(checker, kernels[name], case) for name in passed}
        timer = Timer(checker, self.pace)
        outcomes = timer.race([found for found in heats.values() if isinstance(found, Entrant)], with_baseline=True)
        for name, found in heats.items():
            notes = [*results[name].notes, *timer.notes.get(kernels[name].spec, ())]
            outcome = outcomes[found] if isinstance(found, Entrant) else found
            results[name] = replace(results[name], notes=notes, **fields_of(outcome))
            if results[name].status not in (Status.PASSED, Status.UNSUPPORTED):
                command = checker.command("bench", kernels[name], case, "--arch", checker.target.formats)
                results[name] = replace(results[name], repro=command)
        return [replace(result, kernel=name) for name, result in results.items()]

    def _fastest_config(self, checker: Checker, kernel: KernelInfo, case: Case) -> Entrant | Finding:
        """It is timed again afterwards, because the least of many noisy times is too low."""
        if not kernel.configs:
            return Entrant(kernel.spec, case.id)
        texts = checker.run(ListConfigs(kernel.spec, checker.target))
        entrants = [Entrant(kernel.spec, case.id, text) for text in texts]
        timer, contenders = Timer(checker, self.pace.for_heats()), contender_count(case, checker.target)
        times, findings = {}, []
        for first in range(0, len(entrants), contenders):
            for entrant, outcome in timer.race(entrants[first : first + contenders]).items():
                if isinstance(outcome, Timing):
                    times[entrant] = outcome.microseconds
                elif outcome.status.is_failure:
                    return outcome
                else:
                    findings.append(outcome)
        return min(times, key=times.__getitem__) if times else findings[0]


def selected_cases(selection: Selection, kernels: dict[str, list[KernelInfo]]) -> list[Case]:
    """A suite's cases are fitted to all the kernels of their op, so that those do the same work."""
    named = selection.named_cases()
    if stray := [case for case in named if case.op not in kernels]:
        raise UsageError(f"{stray[0]} is not a case of {' or '.join(kernels)}")
    cases = []
    for op, rivals in kernels.items():
        own = selection.cases({op: None})
        for kernel in rivals:
            if selection.suites:
                own = kernel.fitted(own)
            else:
                own = [case for case in own if case in named or kernel.takes_formats(case)]
        cases += own
    if not cases:
        source = " and ".join(map(str, selection.shapes)) or f"the suite {' and '.join(selection.suites)}"
        raise UsageError(f"{source} gives no case of {' or '.join(kernels)}; name one with --case")
    return cases


def _routed(case: Case, routings: Sequence[str]) -> list[Case]:
    """An op that has none of these routings, or no routing at all, is timed as it is."""
    cases = []
    for routing in routings:
        Case.domains()["routing"].check("routing", routing)
        with suppress(UsageError):
            cases.append(case.but(routing=routing))
    return cases or [case]


def _by_name(kernels: list[KernelInfo]) -> dict[str, KernelInfo]:
    """Namesakes, such as two versions of a kernel, go by their whole specs."""
    counts = Counter(kernel.name for kernel in kernels)
    return {kernel.name if counts[kernel.name] == 1 else kernel.spec: kernel for kernel in kernels}


def test_case(
    moeverify_item: str, moeverify_brief: Any, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    for result in Benchmark.from_json(moeverify_brief).results(moeverify_checker, parse_case(moeverify_item)):
        moeverify_record(result)
