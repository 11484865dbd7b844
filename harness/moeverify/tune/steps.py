"""The units of a tuner's work. Each is one test, and one line of the journal."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from moeverify.bench.timer import Entrant, Pace, Timer, fields_of
from moeverify.child.requests import Extras
from moeverify.child.target import Target
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import Result
from moeverify.records.stored import restored
from moeverify.runner.checker import Checker

CHECK, HEAT, FINAL = "check", "heat", "final"


@dataclass(frozen=True)
class TuningStep:
    """It gives one result for each entrant. All are of one kernel."""

    kind: str
    entrants: tuple[Entrant, ...]

    @property
    def spec(self) -> str:
        return self.entrants[0].spec

    def perform(self, checker: Checker, kernel: KernelInfo, pace: Pace) -> list[Result]:
        if self.kind == CHECK:
            results = [
                checker.replay(kernel, parse_case(entrant.case_id), extras=Extras(causes=(), config=entrant.config))
                for entrant in self.entrants
            ]
        else:
            timer = Timer(checker, pace.for_heats() if self.kind == HEAT else pace)
            outcomes = timer.race(self.entrants)
            notes = list(timer.notes.get(self.spec, ()))
            results = [
                result_of(e, kernel, checker.target, notes=notes, **fields_of(outcomes[e])) for e in self.entrants
            ]
        return [
            replace(result, repro=self._repro(checker, kernel, entrant, result), input_hashes={})
            for entrant, result in zip(self.entrants, results, strict=True)
        ]

    def _repro(self, checker: Checker, kernel: KernelInfo, entrant: Entrant, result: Result) -> str | None:
        if result.status in (Status.PASSED, Status.UNSUPPORTED):
            return None
        case = parse_case(entrant.case_id)
        if entrant.config is None:
            return result.repro or checker.command("bench", kernel, case)
        return checker.command("tune", kernel, case, "--no-plans", f"--config={entrant.config}")


def result_of(entrant: Entrant, kernel: KernelInfo, target: Target, **found: Any) -> Result:
    op = parse_case(entrant.case_id).op
    return Result(entrant.case_id, op, kernel.name, target.arch, target.formats, target.evidence, **found)


def test_step(
    moeverify_item: str, moeverify_brief: Any, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    step = restored(TuningStep, moeverify_brief["steps"][int(moeverify_item)])
    kernel, pace = restored(KernelInfo, moeverify_brief["kernels"][step.spec]), restored(Pace, moeverify_brief["pace"])
    for result in step.perform(moeverify_checker, kernel, pace):
        moeverify_record(result)
