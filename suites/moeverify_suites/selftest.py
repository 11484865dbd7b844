"""What `moeverify selftest` has pytest run: one test for each faulty kernel, and a few for each sound one."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from moeverify.cases.case import Case
from moeverify.ops import parse_case
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import Result
from moeverify.runner.checker import Checker
from moeverify.runner.learning import taught
from moeverify.runner.planning import RunPlan
from moeverify.runner.selection import Selection
from moeverify_suites.scorecard import SPECIMENS
from moeverify_suites.specimens.specimen import Specimen


def test_specimen(
    moeverify_item: str, moeverify_plan: RunPlan, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    """A faulty kernel runs until it is caught, beginning with its witness."""
    name, suite, shard = moeverify_item.split()
    specimen = SPECIMENS[name]
    for checker in _checkers_for(specimen, moeverify_plan, moeverify_checker):
        checker.sandbox.replace_child()
        kernel = checker.describe(specimen.spec)
        kernel.check_signature(specimen.op)
        for case in _cases(specimen, kernel, Selection(suites=[suite], shard=shard), checker, moeverify_plan):
            result = checker.check(kernel, case, ask_peers=specimen.fault_class is not None)
            moeverify_record(result)
            if specimen.fault_class and result.status.is_failure:
                return


def _cases(
    specimen: Specimen, kernel: KernelInfo, selection: Selection, checker: Checker, plan: RunPlan
) -> Iterator[Case]:
    """Nothing is learned from a kernel that its witness catches."""
    witnesses = [parse_case(specimen.witness)] if specimen.witness else []
    yield from (case for case in witnesses if case in selection.cases({specimen.op: kernel}))
    if selection.learns:
        (kernel,) = taught([(specimen.op, kernel)], checker.sandbox, checker.target, plan.machine, plan.conditions)
    yield from (case for case in selection.cases({specimen.op: kernel}) if case not in witnesses)


def _checkers_for(specimen: Specimen, plan: RunPlan, usual: Checker) -> Iterator[Checker]:
    """This machine's device, and then the interpreter if a GPU need not show the fault."""
    conditions = replace(plan.conditions, arch=specimen.arch or plan.conditions.arch)
    if specimen.needs_simulator:
        conditions = replace(conditions, simulate=True)
    if specimen.arch in (None, usual.target.formats) and conditions.simulate == plan.conditions.simulate:
        yield usual
    else:
        with closing(Checker(plan.machine, conditions)) as checker:
            yield checker
    if specimen.needs_interpreter and not usual.target.is_on_cpu:
        with closing(Checker(replace(plan.machine, gpus=[]), conditions)) as checker:
            yield checker
