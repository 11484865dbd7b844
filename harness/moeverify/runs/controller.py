"""The pytest plugin of the process that hands out the plan and gathers the results."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from moeverify.execution.checker import Checker
from moeverify.execution.repro import repro_command
from moeverify.execution.target import Target
from moeverify.outcome import Status
from moeverify.results.result import Result
from moeverify.results.stored import restored
from moeverify.runs.planning import Plan
from moeverify.runs.worker import BRIEF_KEY, RESULT_PROPERTY, Worker

PLAN_KEY = "moeverify_plan"

# Told of each finished item, with its results.
Listener = Callable[[str, list[Result]], None]


class Controller:
    controls_moeverify = True

    def __init__(self, plan: Plan, listener: Listener, brief: object = None, checker: Checker | None = None) -> None:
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
