"""What `moeverify selftest` has pytest run: one test for each faulty kernel, and a few for each sound one."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from moeverify.execution.checker import Checker
from moeverify.ops import parse_case
from moeverify.results.result import Result
from moeverify.runs.planning import Plan
from moeverify.runs.selection import Selection
from moeverify_suites.scorecard import SPECIMENS
from moeverify_suites.specimens.specimen import Specimen


def test_specimen(
    moeverify_item: str, moeverify_plan: Plan, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    name, suite, shard = moeverify_item.split()
    specimen = SPECIMENS[name]
    with _checker_for(specimen, moeverify_plan, moeverify_checker) as checker:
        for result in results_of(specimen, checker, Selection(suite=suite, shard=shard)):
            moeverify_record(result)


def results_of(specimen: Specimen, checker: Checker, selection: Selection) -> Iterator[Result]:
    """A faulty kernel runs until it is caught, beginning with its witness if that is one of the cases."""
    checker.sandbox.replace_child()
    kernel = checker.describe(specimen.spec)
    kernel.check_signature(specimen.op)
    witness = specimen.witness and parse_case(specimen.witness)
    for case in sorted(selection.cases({specimen.op: kernel}), key=lambda case: case != witness):
        result = checker.check(kernel, case, ask_peers=specimen.fault_class is not None)
        yield result
        if specimen.fault_class and result.status.is_failure:
            return


@contextmanager
def _checker_for(specimen: Specimen, plan: Plan, usual: Checker) -> Iterator[Checker]:
    needs_cpu = specimen.needs_interpreter and not usual.target.is_interpreted
    if not needs_cpu and specimen.arch in (None, usual.target.formats):
        yield usual
        return
    machine = replace(plan.machine, gpus=[]) if needs_cpu else plan.machine
    with closing(Checker(machine, replace(plan.conditions, arch=specimen.arch or plan.conditions.arch))) as checker:
        yield checker
