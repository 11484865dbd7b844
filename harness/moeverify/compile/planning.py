"""Compiling kernels for several architectures, into a run folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from moeverify.architectures import ARCHITECTURES, architecture
from moeverify.cases.case import Case
from moeverify.child.target import Conditions
from moeverify.compile.builder import Builder
from moeverify.ops import case_type, parse_case
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.part import Label
from moeverify.records.result import COMPILED, Result
from moeverify.records.run import Run
from moeverify.runner.planning import RunPlan, asked_for, kernels_by_op, once_if_unloadable, require_kernels_for
from moeverify.runner.recording import new_run
from moeverify.runner.scheduling import carry_out
from moeverify.runner.selection import Selection
from moeverify.suites import suite_cases

_BUILDER = pytest.StashKey[Builder]()


def plan_builds(
    spec: str | None, archs: Sequence[str], selection: Selection, timeout: float | None
) -> tuple[RunPlan, Run]:
    """With the run, which has a part for each architecture and no results yet."""
    targets = [architecture(name) for name in dict.fromkeys(archs or ARCHITECTURES)]
    names, conditions = [target.name for target in targets], Conditions(timeout=timeout)
    selection.check()
    with closing(Builder(timeout)) as builder:
        machine = builder.discover()
        kernels = kernels_by_op(spec, selection.implied_ops(), lambda spec: builder.describe(spec, names))
    require_kernels_for(selection, kernels)
    chosen = selection.cases(kernels) if selection.is_chosen else list(telling_cases(kernels))
    cases = [case.id for case in once_if_unloadable(chosen, kernels, chosen)]
    remarks = [
        *selection.remarks,
        *(assumption for target in targets for assumption in target.assumptions),
        *(
            f"The LDS of {target.name} is unknown, so no launch was held to a limit."
            for target in targets
            if not target.lds
        ),
    ]
    plan = RunPlan(machine, conditions, kernels, cases, remarks)
    run = replace(new_run(plan), labels=[Label(name, name, COMPILED) for name in names])
    named, tables = asked_for(selection, cases, kernels)
    run.parts = [replace(run.all_parts[0], labels=[label], named=named, tables=tables) for label in run.labels]
    # By architecture, since a worker needs a fresh child for each.
    return replace(plan, items=[f"{name} {case}" for name in names for case in cases]), run


def carry_out_builds(plan: RunPlan, workers: int | None, record: Callable[[Result], None]) -> None:
    def listen(item: str, results: list[Result]) -> None:
        for result in results:
            record(result)

    carry_out(plan, test_build, workers, listen)


def telling_cases(kernels: dict[str, KernelInfo]) -> Iterator[Case]:
    """Launchers choose tiles by size, and LDS follows the element: a small case, decode, and prefill in each dtype."""
    for op, kernel in kernels.items():
        production = sorted(suite_cases("bench", op), key=lambda case: (case.T, case.cost().flops))
        cases = [case_type(op)(), *production[:1], *production[-1:]]
        with suppress(KeyError):
            cases += [cases[-1].but(dtype=dtype) for dtype in case_type(op).domains()["dtype"].levels]
        yield from kernel.fitted(cases)


@pytest.fixture
def moeverify_builder(moeverify_plan: RunPlan, pytestconfig: pytest.Config) -> Builder:
    """One for the life of the worker."""
    if _BUILDER not in pytestconfig.stash:
        pytestconfig.stash[_BUILDER] = Builder(moeverify_plan.conditions.timeout)
        pytestconfig.add_cleanup(pytestconfig.stash[_BUILDER].close)
    return pytestconfig.stash[_BUILDER]


def test_build(
    moeverify_item: str,
    moeverify_plan: RunPlan,
    moeverify_builder: Builder,
    moeverify_record: Callable[[Result], None],
) -> None:
    arch, _, case_id = moeverify_item.partition(" ")
    case = parse_case(case_id)
    moeverify_record(moeverify_builder.build(moeverify_plan.kernels[case.op], case, arch))
