"""The worker's side of the child process: requests go in, and a reply or a cause of death comes out."""

import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from moeverify.child.deadline import BuildWatch, Deadline
from moeverify.child.importer import environment_for_torch, forked_server, started
from moeverify.child.phases import Phase
from moeverify.child.requests import Reply, Request
from moeverify.records.kernel_info import is_built_in

HARNESS_SECONDS = 900.0

_KEPT_OUTPUT = 1 << 14
_KEPT_REQUESTS = 16


@dataclass
class Death(Exception):
    """The child is gone. With no exit code it was killed, for staying `seconds` in its phase, besides builds."""

    phase: Phase
    exit_code: int | None
    seconds: float
    output: str
    # How long builds held it up in that phase.
    build_seconds: float = 0.0


class Sandbox:
    """`warm_up` is served once, before any child is forked. It must not touch a GPU."""

    def __init__(self, environment: Mapping[str, str] | None = None, warm_up: Request[None] | None = None) -> None:
        self._environment, self._warm_up = dict(environment or {}), warm_up
        self._fork_server: _ForkServer | None = None
        self._child: _Child | None = None
        # In seconds, less those that builds took.
        self.longest_call = 0.0
        # The first and the latest requests that the living child was given.
        self.history: list[Request[Any]] = []

    def run(self, request: Request[Reply], limits: Mapping[Phase, float] | None = None) -> Reply:
        """Each phase has its own limit in seconds, which builds extend."""
        # No kernel runs where another has: that one's modules and global state would still be there.
        if (owners := _owners(request)) and any(_owners(earlier) - owners for earlier in self.history):
            self.replace_child()
        was_used = self._fork_server is not None
        try:
            return request.reply_in(self._run(request, limits or {}))
        except Death as death:
            # A process that died before any user's code ran was harmed by an earlier request, or from outside.
            if not was_used or death.phase is not Phase.PREPARING or death.exit_code is None:
                raise
        return request.reply_in(self._run(request, limits or {}))

    def warm(self, environment: Mapping[str, str], warm_up: Request[None]) -> "Sandbox":
        """Set it up anew, without importing torch again. Whether a GPU's runtime heeds these variables is not sure."""
        self._environment, self._warm_up = dict(environment), warm_up
        self.replace_child()
        return self

    def _run(self, request: Request[Any], limits: Mapping[Phase, float]) -> dict[str, Any]:
        try:
            self._fork_server = self._fork_server or _ForkServer(self._environment)
            self._child = self._child or _Child(self._fork_server, self._setup())
            self.history.append(request)
            del self.history[_KEPT_REQUESTS:-_KEPT_REQUESTS]
            return self._child.run(request, limits, self)
        except Death:
            self.replace_child()
            raise
        except BaseException:
            self.close()
            raise

    def _setup(self) -> str:
        return json.dumps([self._environment, self._warm_up and self._warm_up.as_text()])

    def replace_child(self) -> None:
        self.history = []
        if self._child is not None:
            self._child.end()
            self._child = None
        if self._fork_server is not None and not self._fork_server.is_alive:
            self._fork_server.close()
            self._fork_server = None

    def close(self) -> None:
        if self._fork_server is not None:
            self._fork_server.close()
        self.replace_child()


def _owners(request: Request[Any]) -> set[str]:
    """The built-in kernels are one package, and count as one."""
    return {"" if is_built_in(spec) else spec for spec in request.specs}


class _ForkServer:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._started: subprocess.Popen[bytes] | None = None
        # It is not sure that ROCm heeds a pin that is set after the import.
        is_pinned_on_rocm = bool(environment.get("HIP_VISIBLE_DEVICES"))
        environment = environment_for_torch(environment)
        if not is_pinned_on_rocm and (forked := forked_server(environment, self._errors)):
            self._control, pid = forked
        else:
            self._control, theirs = socket.socketpair()
            with theirs:
                self._started = started("moeverify.child.fork_server", theirs, environment, self._errors)
            pid = self._started.pid
        self._process = psutil.Process(pid)
        self._replies = self._control.makefile("rb")
        self.is_alive = True

    def fork(self, setup: str, channel: int, log: int) -> int:
        with suppress(OSError):
            socket.send_fds(self._control, [setup.encode()], [channel, log])
        pid = self.next_number()
        if pid is None:
            self._errors.seek(0)
            exit_code = self._started.wait() if self._started else os.EX_SOFTWARE
            raise Death(Phase.PREPARING, exit_code, 0, self._errors.read().decode(errors="replace"))
        return pid

    def next_number(self, patience: float = HARNESS_SECONDS) -> int | None:
        """A child's pid, and later its exit code. None if the fork server has died, or its child will not."""
        if self.is_alive:
            self._control.settimeout(patience)
            with suppress(OSError, ValueError):
                return int(self._replies.readline())
        self._kill()
        return None

    def has_news(self) -> bool:
        return bool(select.select([self._control], [], [], 0)[0])

    def close(self) -> None:
        self._kill()
        if self._started:
            self._started.communicate()
        for handle in (self._replies, self._control, self._errors):
            handle.close()

    def _kill(self) -> None:
        self.is_alive = False
        with suppress(psutil.NoSuchProcess):
            self._process.kill()


class _Child:
    def __init__(self, fork_server: _ForkServer, setup: str) -> None:
        self._fork_server = fork_server
        self._channel, theirs = socket.socketpair()
        self._log, their_log = socket.socketpair()
        with theirs, their_log:
            self._pid = fork_server.fork(setup, theirs.fileno(), their_log.fileno())
        self._output = b""
        self._exit_code: int | None = None

    def run(self, request: Request[Any], limits: Mapping[Phase, float], sandbox: Sandbox) -> dict[str, Any]:
        self._output = received = b""
        phase = Phase.PREPARING
        deadline = self._deadline(phase, limits)
        with suppress(OSError):
            self._channel.sendall(request.as_text().encode() + b"\n")
        while True:
            if deadline.has_passed():
                self._ask_for_stack()
                self._kill_descendants()
                raise Death(phase, None, deadline.limit, self._printed(), deadline.build_seconds)
            more = self._receive()
            if more is None:
                exit_code = self.end()
                raise Death(phase, exit_code, deadline.elapsed, self._printed(), deadline.build_seconds)
            *lines, received = (received + more).split(b"\n")
            for message in map(json.loads, lines):
                if "phase" not in message:
                    return dict(message)
                if phase in (Phase.CALLING, Phase.FINISHING):
                    sandbox.longest_call = max(sandbox.longest_call, deadline.own_seconds)
                phase = Phase(message["phase"])
                deadline = self._deadline(phase, limits)

    def end(self) -> int:
        """Make sure that it is dead, and return its exit code."""
        if self._exit_code is None:
            self._signal(signal.SIGKILL)
            exit_code = self._fork_server.next_number(patience=30)
            self._exit_code = -signal.SIGKILL if exit_code is None else exit_code
            self._drain_log(0)
            self._channel.close()
            self._log.close()
        return self._exit_code

    def _deadline(self, phase: Phase, limits: Mapping[Phase, float]) -> Deadline:
        may_build = phase in (Phase.LOADING, Phase.CALLING)
        return Deadline(limits.get(phase, HARNESS_SECONDS), BuildWatch(self._pid) if may_build else None)

    def _printed(self) -> str:
        return self._output.decode(errors="replace")

    def _kill_descendants(self) -> None:
        """A build tool gives each compiler a process group of its own, which a signal to the child's would miss."""
        with suppress(psutil.Error):
            child = psutil.Process(self._pid)
            child.suspend()  # Or it might start others.
            for descendant in child.children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()

    def _receive(self) -> bytes | None:
        """What has arrived within a moment, or None if the child is gone."""
        ready = select.select([self._channel, self._log], [], [], 0.05)[0]
        if self._log in ready:
            self._read_log()
        if self._channel in ready:
            with suppress(OSError):
                return self._channel.recv(1 << 16) or None
            return None
        # A process that it started may keep the channel open.
        gone = self._fork_server.has_news() and not select.select([self._channel], [], [], 0)[0]
        return None if gone else b""

    def _ask_for_stack(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)
        self._drain_log(0.2)

    def _drain_log(self, patience: float) -> None:
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and select.select([self._log], [], [], patience)[0] and self._read_log():
            pass

    def _read_log(self) -> bool:
        more = self._log.recv(1 << 16)
        self._output = (self._output + more)[-_KEPT_OUTPUT:]
        return bool(more)

    def _signal(self, number: int) -> None:
        for send in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                send(self._pid, number)
