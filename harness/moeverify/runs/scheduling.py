"""Carrying out a plan for the command line. pytest and xdist schedule it, out of sight."""

import io
import os
import signal
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest

from moeverify.errors import UsageError
from moeverify.execution.checker import Checker
from moeverify.execution.leases import worker_count
from moeverify.results.result import Result
from moeverify.runs.controller import Controller, Listener
from moeverify.runs.planning import Plan

_NORMAL_ENDS = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
# The user's pytest settings and plugins are for the user's tests.
_ISOLATION = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}


class Stop(Exception):
    """Raised by a listener to end the run once the cases in progress have."""


def carry_out(
    plan: Plan,
    module: str,
    workers: int | None,
    listener: Listener,
    brief: object = None,
    checker: Checker | None = None,
    tx: Sequence[str] = (),
) -> bool:
    """Run the test in `moeverify_suites.<module>` once for each of the plan's items. False if it was stopped.

    The tests get `brief` as a fixture. If they run in this process they use `checker`, which saves starting torch.
    `tx` names the workers, as xdist takes them, in place of `workers` on this host.
    """
    if not plan.items:
        return True
    arguments = [
        *(_on_hosts(module, tx) if tx else _on_this_host(module, plan, workers)),
        *(
            f"--config-file={os.devnull}",
            "--noconftest",
            "--import-mode=importlib",
            "-q",
            "--tb=short",
            "--assert=plain",
        ),
        *("-pno:cacheprovider", "-pxdist.plugin", "-pmoeverify.plugin"),
        # With larger chunks, a worker's queue grows with every quick case, and the others end up waiting for it.
        *("--maxschedchunk=1", f"--max-worker-restart={len(plan.items)}"),
    ]
    guard, output = _Guard(listener), io.StringIO()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with patch.dict(os.environ, _ISOLATION), redirect_stdout(output):
        status = pytest.main(arguments, plugins=[guard, Controller(plan, guard.listen, brief, checker)])
    if guard.error:
        raise guard.error
    if status not in _NORMAL_ENDS:
        raise UsageError(f"pytest could not carry out the run:\n{output.getvalue()[-3000:]}")
    return status != pytest.ExitCode.INTERRUPTED and not guard.has_stopped


def workers_for(plan: Plan, asked: int | None) -> int:
    """A single worker is this very process."""
    return max(1, min(worker_count(plan.machine) if asked is None else asked, len(plan.items)))


def _on_this_host(module: str, plan: Plan, workers: int | None) -> list[str]:
    spec = find_spec(f"moeverify_suites.{module}")
    assert spec is not None
    assert spec.origin is not None
    count = workers_for(plan, workers)
    return [spec.origin, "--rootdir", str(Path(spec.origin).parent), "-n", str(count if count > 1 else 0)]


def _on_hosts(module: str, tx: Sequence[str]) -> list[str]:
    """No argument names a path of this host. With no suite under the root, tests have the same ids everywhere."""
    settings = "".join(f"//env:{name}={value}" for name, value in _ISOLATION.items())
    workers = [f"--tx={spec}{settings}" for spec in tx]
    return ["--pyargs", f"moeverify_suites.{module}", f"--rootdir={Path(os.devnull).parent}", "--dist=load", *workers]


class _Guard:
    """Turns what a listener raises into an orderly end of the session."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.error: UsageError | None = None
        self.has_stopped = False

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def listen(self, item: str, results: list[Result]) -> None:
        try:
            self._listener(item, results)
        except (Stop, UsageError) as reason:
            self.error = self.error or (reason if isinstance(reason, UsageError) else None)
            self.has_stopped = True
            scheduler = self._session.config.pluginmanager.get_plugin("dsession")
            (scheduler or self._session).shouldstop = "stopped"
