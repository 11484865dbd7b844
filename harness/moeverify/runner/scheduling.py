"""Carrying out a plan for the command line. pytest and xdist schedule it, out of sight."""

import io
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from moeverify.errors import UsageError
from moeverify.machine.leases import worker_count
from moeverify.records.result import Result
from moeverify.runner.checker import Checker
from moeverify.runner.planning import RunPlan
from moeverify.runner.workers import Controller, Listener

_NORMAL_ENDS = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
# The user's pytest settings and plugins are for the user's tests.
_ISOLATION = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
_MOST_FAILED_STARTS = 4
# Signals within so many seconds count as one.
_ONE_INTERRUPTION = 0.5


class Stop(Exception):
    """Raised by a listener to end the run once the cases in progress have."""


def carry_out(
    plan: RunPlan,
    test: Callable[..., None],
    workers: int | None,
    listener: Listener,
    brief: object = None,
    checker: Checker | None = None,
    tx: Sequence[str] = (),
) -> bool:
    """Have pytest run this test function once for each of the plan's items. False if it was stopped.

    The tests get `brief` as a fixture. If they run in this process they use `checker`, which saves starting torch.
    `tx` names the workers, as xdist takes them, in place of `workers` on this host.
    """
    if not plan.items:
        return True
    arguments = [
        # No argument names a path of this host. With no code under the root, tests have the same ids everywhere.
        *("--pyargs", f"{test.__module__}::{test.__name__}", f"--rootdir={Path(os.devnull).parent}"),
        *(_on_hosts(tx) if tx else _on_this_host(plan, workers)),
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
    signal.signal(signal.SIGTERM, guard.interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, guard.interrupt)
    with patch.dict(os.environ, _ISOLATION), redirect_stdout(output):
        status = pytest.main(arguments, plugins=[guard, Controller(plan, guard.listen, brief, checker)])
    if guard.error:
        raise guard.error
    if status not in _NORMAL_ENDS:
        raise UsageError(f"pytest could not carry out the run:\n{output.getvalue()[-3000:]}")
    return status != pytest.ExitCode.INTERRUPTED and not guard.has_stopped


def workers_for(plan: RunPlan, asked: int | None) -> int:
    """A single worker is this very process."""
    if asked is None:
        asked = worker_count(plan.machine)
        if gpus := len(plan.machine.gpus):  # A GPU's driver starts one process at a time, which few cases do not repay.
            asked = min(asked, math.ceil(1.5 * math.sqrt(gpus * len(plan.items))))
    return max(1, min(asked, len(plan.items)))


def _on_this_host(plan: RunPlan, workers: int | None) -> list[str]:
    count = workers_for(plan, workers)
    return ["-n", str(count if count > 1 else 0)]


def _on_hosts(tx: Sequence[str]) -> list[str]:
    settings = "".join(f"//env:{name}={value}" for name, value in _ISOLATION.items())
    return ["--dist=load", *(f"--tx={spec}{settings}" for spec in tx)]


class _Guard:
    """Turns what a listener raises into an orderly end of the session."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.error: UsageError | None = None
        self.has_stopped = False
        self._interrupted_at = -math.inf
        self._has_started_a_worker, self._lost_workers = False, 0

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_testnodeready(self) -> None:
        self._has_started_a_worker = True

    def pytest_testnodedown(self, error: object) -> None:
        """xdist would replace workers that cannot start as often as there are cases."""
        self._lost_workers += bool(error)
        if self._lost_workers >= _MOST_FAILED_STARTS and not self._has_started_a_worker:
            advice = "A file here with the name of a library, such as py.py, can cause that"
            self.error = UsageError(f"the workers cannot start. {advice}:\n{str(error)[-1500:]}")
            pytest.exit("no worker started")

    def interrupt(self, *_: object) -> None:
        """Python drops an exception that is raised in a finalizer or a collector's callback, so it is noted too."""
        self.has_stopped = True
        # `timeout` signals both its command and that command's group, and the second would break pytest's teardown.
        if time.monotonic() > self._interrupted_at + _ONE_INTERRUPTION:
            self._interrupted_at = time.monotonic()
            raise KeyboardInterrupt

    def listen(self, item: str, results: list[Result]) -> None:
        try:
            self._listener(item, results)
            if self.has_stopped:
                raise Stop
        except (Stop, UsageError) as reason:
            self.error = self.error or (reason if isinstance(reason, UsageError) else None)
            self.has_stopped = True
            scheduler = self._session.config.pluginmanager.get_plugin("dsession")
            (scheduler or self._session).shouldstop = "stopped"
