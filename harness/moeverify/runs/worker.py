"""The pytest plugin of a process that checks cases: an xdist worker, or pytest itself without xdist."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pytest

from moeverify.compiling.builder import Builder
from moeverify.execution.checker import Checker, survey_machine
from moeverify.execution.sandbox import Sandbox
from moeverify.results.result import Result
from moeverify.runs.planning import Plan

ITEM_ARGUMENT = "moeverify_item"
RESULT_PROPERTY = "moeverify_result"
BRIEF_KEY = "moeverify_brief"


class Worker:
    def __init__(self, plan: Plan, brief: object = None, lent: Checker | None = None) -> None:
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
    def moeverify_plan(self) -> Plan:
        return self._plan

    @pytest.fixture(scope="session")
    def moeverify_brief(self, pytestconfig: pytest.Config) -> Any:
        """Whatever else the command has to tell its tests, as JSON holds it."""
        sent = getattr(pytestconfig, "workerinput", {}).get(BRIEF_KEY)
        return json.loads(sent or json.dumps(self._brief))

    @pytest.fixture
    def moeverify_checker(self) -> Checker:
        """One for the life of the worker."""
        if self._checker is None:
            machine = self._plan.machine
            if self._plan.hosts:  # Hosts can share a name, as containers do, so each looks for itself.
                with closing(Sandbox()) as sandbox:
                    machine = survey_machine(sandbox)
            self._checker = Checker(machine, self._plan.conditions)
        return self._checker

    @pytest.fixture(scope="session")
    def moeverify_builder(self) -> Iterator[Builder]:
        with closing(Builder(self._plan.conditions.timeout)) as builder:
            yield builder

    @pytest.fixture
    def moeverify_record(self, request: pytest.FixtureRequest) -> Callable[[Result], None]:
        """Results travel with the test's report, so workers need no shared disk."""
        return lambda result: request.node.user_properties.append((RESULT_PROPERTY, json.dumps(result.to_json())))
