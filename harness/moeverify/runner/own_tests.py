"""The tests that `moeverify.as_test` makes. Each process that collects them plans them, since no controller can."""

import json
import os
import sys
from collections.abc import Callable, Generator
from contextlib import chdir
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import pytest

from moeverify.api import CHECK_ARGUMENT, REMARK_PROPERTY, TestedKernel
from moeverify.child.target import Conditions
from moeverify.errors import UsageError
from moeverify.ops import op_of, parse_case
from moeverify.outcome import Status
from moeverify.records.judged import NOTHING_JUDGED, main_refusal, remark_on_zeros
from moeverify.records.machine import Machine
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.summary import meaning, title
from moeverify.runner.checker import Checker
from moeverify.runner.own_run import NEWS
from moeverify.runner.planning import Assignment, Planner, RunPlan, assignment_for, require_kernels_for
from moeverify.runner.recording import new_run
from moeverify.runner.selection import Selection
from moeverify.runner.under_pytest import conditions_of, selection_of, single_option
from moeverify.runner.workers import Worker, conclude

_SESSION = pytest.StashKey["_OwnTests"]()

Check = Callable[[pytest.Item], None]


def parametrize(metafunc: pytest.Metafunc, subject: TestedKernel) -> None:
    config = metafunc.config
    if _SESSION not in config.stash:
        config.stash[_SESSION] = _OwnTests(config)
        config.pluginmanager.register(config.stash[_SESSION])
    try:
        checks = config.stash[_SESSION].checks(subject, metafunc.definition.path.parent)
    except UsageError as error:
        # An error of collection would stop the user's other tests too.
        config.stash[_SESSION].shortfalls.append(f"{metafunc.definition.name} could not be planned")
        checks = {"unplanned": partial(_fail, f"moeverify: {error}")}
    checks = checks or {"unselected": config.stash[_SESSION].pass_over}
    metafunc.parametrize(CHECK_ARGUMENT, list(checks.values()), ids=list(checks))


@dataclass(frozen=True)
class _Setting:
    """What a test was planned under. A later test's variables must not change what its results are labelled."""

    machine: Machine
    conditions: Conditions
    environment: dict[str, str]


@dataclass(eq=False)
class _KernelTest:
    """One call of `as_test`. Its cases are those of all the shards."""

    setting: _Setting
    assignment: Assignment
    # The plan of this shard alone.
    plan: RunPlan
    # Those that this process has checked.
    results: dict[str, Result] = field(default_factory=dict)
    # Those that pytest selected. The last one's test fails if the kernel is never judged.
    selected: list[str] = field(default_factory=list)

    def run(self) -> Run:
        """With no results yet. A shard that pytest has cut down completes no other."""
        run, left_out = new_run(replace(self.plan, items=self.selected)), len(self.plan.items) - len(self.selected)
        remark = f"pytest's selection left out {left_out} of {len(self.plan.items)} cases."
        return replace(run, shard=None, remarks=[*run.remarks, remark]) if left_out else run


@dataclass(frozen=True)
class _CaseCheck:
    session: "_OwnTests"
    test: _KernelTest
    case_id: str

    def __call__(self, item: pytest.Item) -> None:
        self.session.check(self.test, self.case_id, item)


class _OwnTests:
    """A process's kernels share a planner and a checker, because starting torch takes seconds."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._planner: Planner | None = None
        self._planned_under: object = None
        self._checker: Checker | None = None
        self._checked_under: _Setting | None = None
        self._ops: set[str] = set()
        self._tests: list[_KernelTest] = []
        self.shortfalls: list[str] = []
        # For the next report to carry to `OwnRun`.
        self._news: dict[str, Any] = {}

    def checks(self, subject: TestedKernel, folder: Path) -> dict[str, Check]:
        """By the id of each one's test."""
        if self._config.option.moe_kernel and not self._has_suites():
            raise UsageError("--moe-kernel is for `--pyargs moeverify_suites`, and not for as_test")
        asked = selection_of(self._config)
        own = Selection([subject.op] if subject.op else [], [subject.suite] if subject.suite else [], subject.case_ids)
        asked.check()
        own.check()
        planner = self._current_planner()
        kernels = planner.kernels(subject.spec_from(folder), own.implied_ops())
        self._ops |= set(kernels)
        chosen = replace(asked if asked.is_chosen else own, shard=None)
        chosen = chosen.with_saved(single_option(self._config, "regressions"))
        kernels = {op: kernel for op, kernel in kernels.items() if not asked.ops or op in asked.ops}
        # The options are for every kernel of the session, so they may hold only cases of other ops.
        if not kernels or (asked.is_chosen and not chosen.cases(kernels)):
            return {}
        if not asked.is_chosen:
            require_kernels_for(own, kernels)
        if chosen.learns:
            (kernels,) = planner.with_learned_cases([kernels])
        whole = assignment_for(chosen, kernels)
        own_share = assignment_for(replace(chosen, shard=asked.shard), kernels) if asked.shard else whole
        remarks = [*planner.target.remarks, *chosen.remarks]
        plan = RunPlan(planner.machine, planner.conditions, kernels, own_share.planned, remarks, [own_share])
        test = _KernelTest(_Setting(planner.machine, planner.conditions, dict(os.environ)), whole, plan)
        self._tests.append(test)
        # Without its op, an id is never taken for an item of the suites' plan in the same session.
        return {case_id.partition(":")[2]: _CaseCheck(self, test, case_id) for case_id in plan.items}

    def check(self, test: _KernelTest, case_id: str, item: pytest.Item) -> None:
        kernel, result = test.assignment.kernels[op_of(case_id)], self._result(test, case_id, again=True)
        if self._is_recorded:
            self._news["result"] = [self._tests.index(test), result.to_json()]
        remarks = [*result.notes, *filter(None, [test.setting.machine.unused_gpu])]
        if result.lacked_gpu:
            remarks.append("Cases that need a GPU were skipped, because none is in use.")
        elif result.status is not Status.UNSUPPORTED and not kernel.load_failure:
            remarks += [f"{title(result.label)}: {meaning(result.label)}.", *kernel.caveats(result.op)]
        gap = None
        if result.is_refusal and case_id in test.assignment.named:
            gap = f"there is no verdict on {case_id}, which was asked for by name: {result.message}"
        elif [case_id] == test.selected[-1:] and result.status in (Status.PASSED, Status.UNSUPPORTED):
            gap = self._noted(self._unanswered()) or self._gap(test, remarks)
        item.user_properties += [(REMARK_PROPERTY, f"{kernel.name}: {remark}") for remark in remarks]
        if gap:
            pytest.fail(f"moeverify: {kernel.name}: {gap}", pytrace=False)
        conclude(result)

    def pass_over(self, _: pytest.Item) -> NoReturn:
        if gap := self._noted(self._unanswered()):
            pytest.fail(f"moeverify: {gap}", pytrace=False)
        pytest.skip("the --moe options leave this kernel no case")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._close_planner()
        for item in session.items:
            check = item.callspec.params.get(CHECK_ARGUMENT) if hasattr(item, "callspec") else None
            if isinstance(check, _CaseCheck):
                check.test.selected.append(check.case_id)
        self._tests = [test for test in self._tests if test.selected or not test.plan.items]
        if self._is_recorded:
            self._news = {"runs": [asdict(test.run()) for test in self._tests], "shortfalls": self.shortfalls}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._news:
            setattr(report, NEWS, json.dumps(self._news))
            self._news = {}
        return report

    def pytest_unconfigure(self) -> None:
        self._close_planner()
        self._close_checker()

    @property
    def _is_recorded(self) -> bool:
        """Where the session has the suites too, the run folder is theirs."""
        return bool(self._config.option.moe_out) and not self._has_suites()

    def _noted(self, shortfall: str | None) -> str | None:
        """The results could not show it, so the run folder is told."""
        if shortfall:
            self._news.setdefault("shortfalls", []).append(shortfall)
        return shortfall

    def _has_suites(self) -> bool:
        return any(isinstance(plugin, Worker) for plugin in self._config.pluginmanager.get_plugins())

    def _unanswered(self) -> str | None:
        """What the --moe options ask for, if it is for none of the session's kernels."""
        if self._has_suites():
            return None
        asked = selection_of(self._config)
        try:
            require_kernels_for(asked, sorted(self._ops))
        except UsageError as error:
            return f"{error}, so no test checks it"
        strays = [op for op in asked.ops if op not in self._ops]
        return f"no test checks a kernel of {strays[0]}" if strays else None

    def _current_planner(self) -> Planner:
        """Its child keeps the path and the variables of its start, and collecting a module can change both."""
        now = (set(sys.path), dict(os.environ))
        if self._planner is None or self._planned_under != now:
            self._close_planner()
            self._planner, self._planned_under = Planner(conditions_of(self._config)), now
        return self._planner

    def _gap(self, test: _KernelTest, remarks: list[str]) -> str | None:
        """Why the kernel has not been judged. Other workers' results are out of reach, so it may check cases again."""
        tables = {f" on the rows of {path}": rows for path, rows in test.assignment.tables.items() if rows}
        for place, cases in {"": test.assignment.planned, **tables}.items():
            known_first = sorted(cases, key=lambda case: (case not in test.results, case not in test.selected))
            if verdict := next((r for case in known_first if (r := self._result(test, case)).judges_kernel), None):
                if verdict.status.is_failure and verdict.case not in test.selected:
                    return f"the selected cases judge nothing, and {verdict.case} fails: {verdict.message}"
                continue
            results = [test.results[case] for case in cases]
            if unused_gpu := test.setting.machine.unused_gpu:
                return f"{NOTHING_JUDGED}{place}. {unused_gpu}"
            if not _lacks_only_a_gpu(results):
                reason = f". The main reason: {main_refusal(results)}" if main_refusal(results) else ""
                return f"{NOTHING_JUDGED}{place}{remark_on_zeros(results)}{reason}"
            subject = "it needs" if any(r.lacked_gpu and r.input_hashes for r in results) else "it or its cases need"
            remarks.append(f"NOT JUDGED{place}: {subject} a GPU, and there is none.")
        return None

    def _result(self, test: _KernelTest, case_id: str, again: bool = False) -> Result:
        if case_id in test.results and not again:
            return test.results[case_id]
        setting = test.setting
        with chdir(self._config.invocation_params.dir), patch.dict(os.environ, setting.environment, clear=True):
            if self._checker is None or self._checked_under != setting:
                self._close_checker()
                self._checker, self._checked_under = Checker(setting.machine, setting.conditions), setting
            test.results[case_id] = self._checker.check(test.assignment.kernels[op_of(case_id)], parse_case(case_id))
        return test.results[case_id]

    def _close_planner(self) -> None:
        if self._planner:
            self._planner.close()
            self._planner = None

    def _close_checker(self) -> None:
        if self._checker:
            self._checker.close()
            self._checker = None


def _lacks_only_a_gpu(results: list[Result]) -> bool:
    """Some cases need a GPU whatever the kernel. They excuse it only if it refused no other."""
    waiting = [result for result in results if result.lacked_gpu]
    was_called = any(result.input_hashes for result in waiting)
    return was_called or (bool(waiting) and not any(result.is_refusal for result in results))


def _fail(message: str, _: pytest.Item) -> NoReturn:
    pytest.fail(message, pytrace=False)
