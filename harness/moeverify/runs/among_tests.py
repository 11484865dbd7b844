"""The tests that `moeverify.as_test` makes. Each process that collects them plans them, since no controller can."""

import os
import sys
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

import pytest

from moeverify.cases.case import Case
from moeverify.errors import UsageError
from moeverify.execution.checker import Checker
from moeverify.execution.conditions import Conditions
from moeverify.outcome import Status
from moeverify.reports.summary import meaning, title
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.machine import Machine
from moeverify.runs.planning import Planner, cases_for
from moeverify.runs.selection import Selection
from moeverify.runs.under_pytest import conclude, conditions_of, selection_of
from moeverify.runs.worker import Worker
from moeverify.users_tests import CHECK_ARGUMENT, REMARK_PROPERTY, Subject

_SESSION = pytest.StashKey["_Session"]()

Check = Callable[[pytest.Item], None]


def parametrize(metafunc: pytest.Metafunc, subject: Subject) -> None:
    config = metafunc.config
    if _SESSION not in config.stash:
        config.stash[_SESSION] = _Session(config)
        config.pluginmanager.register(config.stash[_SESSION])
    try:
        checks = config.stash[_SESSION].checks(subject, metafunc.definition.path.parent)
    except UsageError as error:
        # An error of collection would stop the user's other tests too.
        checks = {"unplanned": partial(_fail, f"moeverify: {error}")}
    checks = checks or {"unselected": partial(_skip, "the --moe options leave this kernel no case")}
    metafunc.parametrize(CHECK_ARGUMENT, list(checks.values()), ids=list(checks))


@dataclass(frozen=True)
class _Setting:
    """What a test was planned under. A later test's variables must not change what its results are labelled."""

    machine: Machine
    conditions: Conditions
    environment: dict[str, str]


class _Session:
    """A process's kernels share a planner and a checker, because starting torch takes seconds."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._planner: Planner | None = None
        self._planned_under: object = None
        self._checker: Checker | None = None
        self._checked_under: _Setting | None = None

    def checks(self, subject: Subject, folder: Path) -> dict[str, Check]:
        """By the id of each one's test."""
        self._refuse_options_of_the_suites()
        asked, regressions = selection_of(self._config), self._config.option.moe_regressions
        own = Selection([] if subject.op is None else [subject.op], subject.suite, subject.case_ids, shard=asked.shard)
        asked.check()
        own.check()
        planner = self._current_planner()
        kernels = planner.kernels(subject.spec_from(folder), own.implied_ops())
        if asked.suite or asked.case_ids or asked.shapes:
            # The options are for every kernel of the session, so they may hold cases of other ops.
            cases = asked.with_saved(regressions).cases(kernels)
        else:
            cases = cases_for(own.with_saved(regressions), kernels)
        cases = [case for case in cases if not asked.ops or case.op in asked.ops]
        if any(kernel.load_failure for kernel in kernels.values()):
            cases = cases[:1]  # The others would only say the same.
        setting = _Setting(planner.machine, planner.conditions, dict(os.environ))
        # Without its op, an id is never taken for an item of the suites' plan in the same session.
        return {case.id.partition(":")[2]: partial(self._check, setting, kernels[case.op], case) for case in cases}

    def pytest_collection_finish(self) -> None:
        self._close_planner()

    def pytest_unconfigure(self) -> None:
        self._close_planner()
        self._close_checker()

    def _refuse_options_of_the_suites(self) -> None:
        config = self._config
        has_suites = any(isinstance(plugin, Worker) for plugin in config.pluginmanager.get_plugins())
        if (config.option.moe_kernel or config.option.moe_out) and not has_suites:
            raise UsageError("--moe-kernel and --moe-out are for `--pyargs moeverify_suites`, and not for as_test")

    def _current_planner(self) -> Planner:
        """Its child keeps the path and the variables of its start, and collecting a module can change both."""
        now = (set(sys.path), dict(os.environ))
        if self._planner is None or self._planned_under != now:
            self._close_planner()
            self._planner, self._planned_under = Planner(conditions_of(self._config)), now
        return self._planner

    def _check(self, setting: _Setting, kernel: KernelInfo, case: Case, item: pytest.Item) -> None:
        with chdir(self._config.invocation_params.dir), patch.dict(os.environ, setting.environment, clear=True):
            if self._checker is None or self._checked_under != setting:
                self._close_checker()
                self._checker, self._checked_under = Checker(setting.machine, setting.conditions), setting
            result = self._checker.check(kernel, case)
        if result.status is not Status.UNSUPPORTED and not kernel.load_failure:
            remarks = [f"{title(result.label)}: {meaning(result.label)}.", *kernel.caveats(case.op)]
            item.user_properties += [(REMARK_PROPERTY, f"{kernel.name}: {remark}") for remark in remarks]
        conclude(result)

    def _close_planner(self) -> None:
        if self._planner:
            self._planner.close()
            self._planner = None

    def _close_checker(self) -> None:
        if self._checker:
            self._checker.close()
            self._checker = None


def _fail(message: str, _: pytest.Item) -> NoReturn:
    pytest.fail(message, pytrace=False)


def _skip(reason: str, _: pytest.Item) -> NoReturn:
    pytest.skip(reason)
