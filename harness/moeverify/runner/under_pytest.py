"""A run that the user started with pytest itself."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from moeverify.cases.case import stable_hash
from moeverify.child.importer import sharing_imports
from moeverify.child.target import Conditions
from moeverify.errors import UsageError
from moeverify.machine.leases import worker_count
from moeverify.records.result import Result
from moeverify.reports.terminal import closing_lines
from moeverify.runner.hosts import plan_on_hosts
from moeverify.runner.planning import RunPlan, make_plan
from moeverify.runner.recording import Recorder, new_run
from moeverify.runner.selection import Selection
from moeverify.runner.workers import Controller, Worker, item_of

_PLAN = pytest.StashKey[RunPlan]()


def join_as_worker(config: pytest.Config, plan_text: str) -> None:
    config.pluginmanager.register(Worker(RunPlan.from_json(json.loads(plan_text))))


def auto_workers(config: pytest.Config) -> int:
    return worker_count(_plan(config).machine)


def take_control(config: pytest.Config) -> None:
    session = _SuiteRun(config)
    config.pluginmanager.register(session)
    config.pluginmanager.register(Controller(_plan(config), session.record))


def selection_of(config: pytest.Config, more_cases: Sequence[str] = ()) -> Selection:
    cases, shard = [*config.option.moe_case, *more_cases], single_option(config, "shard")
    return Selection(
        config.option.moe_op, repeated_option(config, "suite"), cases, repeated_option(config, "shapes"), shard
    )


def conditions_of(config: pytest.Config) -> Conditions:
    option = config.option
    arch, simulate = single_option(config, "arch"), option.moe_simulate
    return Conditions(arch, option.moe_timeout, option.moe_emulated, option.moe_calibration, simulate=simulate)


def repeated_option(config: pytest.Config, name: str) -> list[Any]:
    """Its values on the command line, which overrule those in pytest's settings."""
    typed = sum(str(word).partition("=")[0] == f"--moe-{name}" for word in config.invocation_params.args)
    return list(dict.fromkeys(getattr(config.option, f"moe_{name}")[-typed:]))


def single_option(config: pytest.Config, name: str) -> Any:
    first, *others = repeated_option(config, name) or [None]
    if others:
        raise UsageError(f"--moe-{name} takes one value, but was given several. Run pytest once for each")
    return first


def _plan(config: pytest.Config) -> RunPlan:
    if _PLAN not in config.stash:
        held = ExitStack()
        held.enter_context(sharing_imports())
        config.add_cleanup(held.close)
        try:
            # A test's node id holds its case's id, which need not be in any suite.
            tests = [item_of(str(argument)) for argument in config.args if "::test_kernel[" in str(argument)]
            selection = selection_of(config, [test.split()[0] for test in tests if ":" in test])
            selection = selection.with_saved(single_option(config, "regressions"))
            tx = _remote_workers(config)
            plan = partial(plan_on_hosts, tx) if tx else make_plan
            config.stash[_PLAN] = plan(repeated_option(config, "kernel"), selection, conditions_of(config))
        except UsageError as error:
            raise pytest.UsageError(f"moeverify: {error}") from None
    return config.stash[_PLAN]


def _remote_workers(config: pytest.Config) -> list[str]:
    """xdist uses --tx only with --dist, and -n replaces it."""
    tx: list[str] = config.getoption("tx", [])
    is_used = config.getoption("dist", "no") != "no" and config.getoption("numprocesses", None) is None
    return tx if is_used and any("ssh=" in spec for spec in tx) else []


class _SuiteRun:
    """Writes the run folder for the cases that pytest selected, and ends with their summary."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._plan = config, _plan(config)
        self._recorder: Recorder | None = None
        self._report: Path | None = None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not session.config.option.collectonly:
            self._begin([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._begin(ids)

    def record(self, item: str, results: list[Result]) -> None:
        assert self._recorder is not None
        for result in results:
            self._recorder.add(result)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._recorder:
            return
        self._report, run = self._recorder.finish(), self._recorder.run
        if run.exit_status and not session.exitstatus:
            # No test failed, so pytest's last line and its own JUnit file would both be clean.
            error = pytest.CollectReport("moeverify", "failed", run.headline, None)
            session.config.hook.pytest_collectreport(report=error)
            session.exitstatus = run.exit_status

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._recorder:
            terminalreporter.section("moeverify")
            terminalreporter.line("\n".join([*closing_lines(self._recorder.run), f"Report: {self._report}"]).strip())

    def _begin(self, node_ids: list[str]) -> None:
        selected = set(map(item_of, node_ids))
        items = [item for item in self._plan.items if item in selected]
        if items and self._recorder is None:
            try:
                self._recorder = Recorder(new_run(self._narrowed_to(items)), self._config.option.moe_out)
            except UsageError as error:
                raise pytest.UsageError(f"moeverify: {error}") from None

    def _narrowed_to(self, items: list[str]) -> RunPlan:
        """A shard that pytest has cut down completes only the shards that were cut by the same rule."""
        plan, option, left_out = self._plan, self._config.option, len(self._plan.items) - len(items)
        rule = [option.keyword, option.markexpr, option.deselect]
        if not (left_out or any(rule)):
            return plan
        mark = f"{stable_hash(repr(rule if any(rule) else items)):x}"
        assignments = [
            replace(one, shard=one.shard and replace(one.shard, whole=one.shard.whole + mark))
            for one in plan.assignments
        ]
        remarks = [f"pytest's selection left out {left_out} of {len(plan.items)} cases."] if left_out else []
        return replace(plan, items=items, assignments=assignments, remarks=[*plan.remarks, *remarks])
