"""The two pytest plugins that carry out a plan: the controller hands it out, and each worker checks its cases.

`test_kernel` is the test that they run for each case, under `moeverify run` and under a user's own pytest alike.
"""

import json
import re
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import pytest

from moeverify.child.sandbox import Sandbox
from moeverify.child.target import Target
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.records.stored import restored
from moeverify.reports.failures import result_lines
from moeverify.runner.checker import Checker, discover_machine
from moeverify.runner.planning import RunPlan
from moeverify.runner.repro import repro_command

ITEM_ARGUMENT = "moeverify_item"
RESULT_PROPERTY = "moeverify_result"
BRIEF_KEY = "moeverify_brief"
_BRIEF = pytest.StashKey[Any]()

PLAN_KEY = "moeverify_plan"

# Told of each finished item, with its results.
Listener = Callable[[str, list[Result]], None]


def test_kernel(
    moeverify_item: str, moeverify_plan: RunPlan, moeverify_checker: Checker, moeverify_record: Callable[[Result], None]
) -> None:
    result = moeverify_checker.check(*moeverify_plan.subject_of(moeverify_item))
    moeverify_record(result)
    conclude(result)


def conclude(result: Result) -> None:
    """End a test as its case ended. `invalid` is no verdict, but a skip would let it go unnoticed."""
    if result.status is Status.UNSUPPORTED:
        pytest.skip(result.message)
    if result.status is not Status.PASSED:
        pytest.fail("\n".join(result_lines(result)), pytrace=False)


class Worker:
    def __init__(self, plan: RunPlan, brief: object = None, lent: Checker | None = None) -> None:
        self._plan, self._brief = plan, brief
        self._checker = self._lent = lent

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if ITEM_ARGUMENT in metafunc.fixturenames:
            # Left to itself, pytest replaces a long id by a number.
            metafunc.parametrize(ITEM_ARGUMENT, self._plan.items, ids=self._plan.items)

    def pytest_sessionfinish(self) -> None:
        if self._checker and not self._lent:
            self._checker.close()

    @pytest.fixture
    def moeverify_plan(self) -> RunPlan:
        return self._plan

    @pytest.fixture
    def moeverify_brief(self, pytestconfig: pytest.Config) -> Any:
        """Whatever else the command has to tell its tests, as JSON holds it."""
        if _BRIEF not in pytestconfig.stash:
            sent = getattr(pytestconfig, "workerinput", {}).get(BRIEF_KEY)
            pytestconfig.stash[_BRIEF] = json.loads(sent or json.dumps(self._brief))
        return pytestconfig.stash[_BRIEF]

    @pytest.fixture
    def moeverify_checker(self) -> Checker:
        """One for the life of the worker."""
        if self._checker is None:
            machine = self._plan.machine
            if self._plan.hosts:  # Hosts can share a name, as containers do, so each looks for itself.
                with closing(Sandbox()) as sandbox:
                    machine = discover_machine(sandbox)
            self._checker = Checker(machine, self._plan.conditions)
        return self._checker

    @pytest.fixture
    def moeverify_record(self, request: pytest.FixtureRequest) -> Callable[[Result], None]:
        """Results travel with the test's report, so workers need no shared disk."""
        return lambda result: request.node.user_properties.append((RESULT_PROPERTY, json.dumps(result.to_json())))


class Controller:
    controls_moeverify = True

    def __init__(self, plan: RunPlan, listener: Listener, brief: object = None, checker: Checker | None = None) -> None:
        self._plan, self._listener, self._brief, self._checker = plan, listener, brief, checker
        self._pending = set(plan.items)

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(Worker(self._plan, self._brief, self._checker))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, config: pytest.Config) -> None:
        """Each host has its own pytest. xdist would copy this one into its folder, over anything of that name."""
        if not (config.option.rsyncdir or config.getini("rsyncdirs")):
            scheduler: Any = config.pluginmanager.get_plugin("dsession")
            scheduler.nodemanager.roots = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[PLAN_KEY] = json.dumps(self._plan.to_json())
        node.workerinput[BRIEF_KEY] = json.dumps(self._brief)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        item = item_of(report.nodeid)
        if item not in self._pending or not (report.when == "call" or report.failed):
            return
        self._pending.remove(item)
        recorded = [str(value) for name, value in report.user_properties if name == RESULT_PROPERTY]
        results = [restored(Result, json.loads(text)) for text in recorded]
        if report.failed and not results and re.split("[: ]", item)[0] in self._plan.kernels:
            results = [self._lost(item, report)]
        elif report.failed and not results:
            print(f"moeverify: {item} failed in the harness:\n{report.longreprtext}", file=sys.__stderr__)
        self._listener(item, results)

    def _lost(self, item: str, report: pytest.TestReport) -> Result:
        """The worker died or raised. Kernels run elsewhere, so that is never a kernel's fault."""
        plan = self._plan
        kernel, case = plan.subject_of(item)
        target = Target.all_on(plan.machine, plan.conditions)[0]
        message = f"the pytest worker gave no result:\n{report.longreprtext[-1500:]}"
        repro = repro_command(case, kernel.spec, target.formats, plan.conditions)
        return replace(target.result(case.id, kernel.name, Status.INVALID, message), repro=repro)


def item_of(node_id: str) -> str:
    return node_id.partition("[")[2].removesuffix("]")
