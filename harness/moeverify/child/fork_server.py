"""The process that forks children, and the loop in which a child serves requests.

The fork server imports torch once and never touches a GPU, so a dead child is replaced in milliseconds.
Where that import makes forking unsafe, the fork server starts again without torch, and each child imports its own.
It also ends its child when the worker goes away, however that happens.
"""

import ctypes
import faulthandler
import json
import os
import resource
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module

from moeverify.child import phases
from moeverify.child.fork_safety import HAZARD_VARIABLE, fork_hazard, known_hazard
from moeverify.child.requests import answer_to

_PR_SET_PDEATHSIG = 1
_WITH_TORCH = "moeverify.child.checking"


def main(control: socket.socket) -> None:
    environment = dict(os.environ)
    if not known_hazard() and (hazard := hazard_of_importing()):
        # This also gives back whatever the import took of the GPU.
        os.execve(sys.executable, sys.orig_argv, {**environment, HAZARD_VARIABLE: hazard})
    serve(control, children_import=bool(known_hazard()))


def hazard_of_importing() -> str:
    """Import torch, and say why this process must then not be forked."""
    import_module(_WITH_TORCH)
    return fork_hazard()


def serve(control: socket.socket, children_import: bool) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    done = b""
    while True:
        setup, descriptors, _, _ = socket.recv_fds(control, 1 << 16, 2)
        if not descriptors:
            return
        if setup != done and not children_import:
            _set_up(*json.loads(done := setup))
        pid = os.fork()
        if not pid:
            control.close()
            _become_child(descriptors[0], descriptors[1], setup if children_import else None)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(OSError):
            control.sendall(f"{pid}\n".encode())
        exit_code = _wait_for(pid, control)
        with suppress(OSError):
            control.sendall(f"{exit_code}\n".encode())


def _set_up(environment: dict[str, str], warm_up: str | None) -> None:
    os.environ.update(environment)
    import_module(_WITH_TORCH)
    if warm_up:
        answer_to(warm_up)


def _wait_for(pid: int, control: socket.socket) -> int:
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        # The worker says nothing while a child lives, so a readable socket means that it has gone.
        if select.select([control], [], [], 0.01)[0]:
            os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # Compilers and whatever else it started.
    return os.waitstatus_to_exitcode(ended[1])


def _become_child(channel: int, log: int, setup: bytes | None) -> None:
    """`setup` is given if the fork server has not carried it out."""
    try:
        os.setpgid(0, 0)
        # If the fork server is killed with the worker, nothing else would end a kernel that hangs.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(channel, False)
        for standard in (1, 2):
            os.dup2(log, standard)
        os.close(log)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        if setup:
            _set_up(*json.loads(setup))
        _serve(socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(os.EX_SOFTWARE)


def _serve(channel: socket.socket) -> None:
    def send(text: str) -> None:
        channel.sendall(text.encode() + b"\n")

    phases.listen(lambda phase: send(json.dumps({"phase": phase})))
    for line in channel.makefile("rb"):
        send(answer_to(line))


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
