"""Importing torch once for a whole command.

That takes several seconds, and the planner, each worker and each step of a night need a fork server that has done it.
So one process imports it, and forks those on request. Its descendants find its socket through the environment.
"""

import hashlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import IO

_FOLDER_VARIABLE = "_MOEVERIFY_IMPORTER"
# Our own variables, and what pytest and the terminal set for their subprocesses. The import heeds none of them.
_IRRELEVANT = (_FOLDER_VARIABLE, "MOEVERIFY_", "PYTEST_", "PYTHONPATH", "COLUMNS", "LINES")
# Workers already fill the cores, and a thread pool does not survive a fork.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def environment_for_torch(more: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path if entry)
    return {**os.environ, **_ONE_THREAD, **more, "PYTHONPATH": path}


def started(
    module: str, channel: socket.socket, environment: Mapping[str, str], log: IO[bytes] | int
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", module, str(channel.fileno())],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        pass_fds=[channel.fileno()],
        start_new_session=True,
    )


@contextmanager
def sharing_imports() -> Iterator[None]:
    """It does nothing where an outer one serves this process already."""
    if (address := _address()) and address.exists():
        yield
        return
    outer = os.environ.get(_FOLDER_VARIABLE, "")
    with ExitStack() as held:
        held.callback(os.environ.update, {_FOLDER_VARIABLE: outer})
        # A socket's path has at most 107 bytes. With a longer one, each fork server imports for itself.
        with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
            os.environ[_FOLDER_VARIABLE] = held.enter_context(tempfile.TemporaryDirectory(prefix="moeverify-"))
            listener.bind(str(_address()))
            listener.listen(socket.SOMAXCONN)
            process = held.enter_context(started(__name__, listener, environment_for_torch({}), subprocess.DEVNULL))
            held.callback(process.kill)
        yield


def forked_server(environment: Mapping[str, str], log: IO[bytes]) -> tuple[socket.socket, int] | None:
    """A new fork server's socket and pid, if an importer serves this process."""
    control = socket.socket(socket.AF_UNIX)
    with suppress(OSError, ValueError):
        control.connect(str(_address() or os.devnull))
        socket.send_fds(control, [b"\n"], [log.fileno()])
        control.sendall(json.dumps([environment, str(Path.cwd())]).encode() + b"\n")
        return control, int(control.recv(32))
    control.close()
    return None


def _address() -> Path | None:
    """It is named for all that bears on the import, so a process that differs in any of it finds no socket."""
    if not os.environ.get(_FOLDER_VARIABLE):
        return None
    environment = {**environment_for_torch({}), "_": ""}
    variables = sorted(item for item in environment.items() if not item[0].startswith(_IRRELEVANT))
    # Not where this process found them, but where a new one would.
    specs = (PathFinder.find_spec(name) for name in ("torch", "sitecustomize", "usercustomize"))
    facts = (sys.executable, __file__, [spec and spec.origin for spec in specs], variables)
    return Path(os.environ[_FOLDER_VARIABLE], hashlib.sha256(ascii(facts).encode()).hexdigest()[:16])


def _serve(listener: socket.socket) -> socket.socket | None:
    """Returns in each fork, with its socket. The command holds the other end of standard input while it lives."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        control, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return control
        control.close()
    shutil.rmtree(os.environ[_FOLDER_VARIABLE], ignore_errors=True)
    return None


def _take_on_requesters_state(control: socket.socket) -> None:
    os.setsid()
    _, (log,), _, _ = socket.recv_fds(control, 1, 1)
    for standard in (1, 2):
        os.dup2(log, standard)
    os.close(log)
    with control.makefile("rb") as request:
        environment, folder = json.loads(request.readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = environment["PYTHONPATH"].split(os.pathsep)
    control.sendall(f"{os.getpid()}\n".encode())


def main(listener: socket.socket) -> None:
    fork_server = import_module("moeverify.child.fork_server")
    with listener:
        control = None if fork_server.hazard_of_importing() else _serve(listener)
    if control:
        _take_on_requesters_state(control)
        fork_server.serve(control, children_import=False)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
