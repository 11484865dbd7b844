"""Whose fault it is when the child dies or hangs, and the cause in a few lines."""

import os
import re
import signal
import sysconfig
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from moeverify.child.phases import Phase
from moeverify.outcome import Finding, Status

# A bundle's script imports this module where only torch is installed, and the sandbox needs more.
if TYPE_CHECKING:
    from moeverify.child.sandbox import Death

WHILE_BUILDING = "while Triton compiled a launch"

_LIBRARIES = ("moeverify", "torch", "triton", "numpy", "coverage", "einops", "packaging", "sympy")
_FRAME = re.compile(r'^  File "(?P<file>.+)", line (?P<line>\d+) in (?P<function>.+)$', re.MULTILINE)
_STACK_DUMP = re.compile(r"^(Fatal Python error|Current thread|Thread 0x|Stack \(most recent)", re.MULTILINE)
_MOST_OUTPUT = 600


def is_users_file(path: str) -> bool:
    """Told by where the libraries really are, since users have folders called `triton` too."""
    return not (is_pythons_file(path) or path.startswith(library_folders()))


def is_kernels_code(path: str) -> bool:
    """`import_alone` refuses cases on a kernel's behalf, but its own lines would tell the user nothing."""
    return is_users_file(path) and not path.endswith("/moeverify_kernels/alone.py")


def is_pythons_file(path: str) -> bool:
    return path.startswith("<") or (path.startswith(_standard_library()) and not is_installed(path))


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


@cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep


@cache
def library_folders() -> tuple[str, ...]:
    specs = filter(None, map(find_spec, _LIBRARIES))
    return tuple(folder + os.sep for spec in specs for folder in spec.submodule_search_locations or ())


def may_be_from_outside(death: "Death") -> bool:
    return death.exit_code in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)


def kills_for_memory() -> int:
    """How many processes Linux has killed for lack of memory, or 0 if it does not say."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)$", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0


def finding_for(death: "Death") -> Finding:
    cause = _cause(death)
    match death.phase:
        case Phase.PREPARING:
            return Finding(Status.INVALID, f"before the kernel was called, the process {cause}")
        case Phase.LOADING:
            status = Status.TIMEOUT if death.exit_code is None else Status.ERROR
            return Finding(status, f"while the kernel was being imported, the process {cause}")
        case Phase.BUILDING:
            status = Status.ERROR if death.exit_code not in (None, -signal.SIGKILL) else Status.INVALID
            return Finding(status, f"{WHILE_BUILDING}, the process {cause}")
        case Phase.CALLING | Phase.FINISHING:
            return Finding(Status.TIMEOUT if death.exit_code is None else Status.CRASHED, f"the kernel {cause}")
    # A kernel that corrupts the heap can bring the process down later. A kill or an exception is not its doing.
    is_innocent = death.exit_code in (None, -signal.SIGKILL, os.EX_SOFTWARE)
    return Finding(Status.INVALID if is_innocent else Status.CRASHED, f"after the kernel returned, the process {cause}")


def _cause(death: "Death") -> str:
    if death.exit_code is None:
        cause = f"did not finish within {death.seconds:g} s"
        if death.build_seconds >= 1:
            cause += f", besides {death.build_seconds:.0f} s in which subprocesses were at work, as in a build"
    elif death.exit_code < 0:
        number = -death.exit_code
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        cause = f"died of {name} ({signal.strsignal(number)})"
    else:
        cause = f"exited with status {death.exit_code}"
    frame = next((frame for frame in _FRAME.finditer(death.output) if is_users_file(frame["file"])), None)
    if frame:
        cause += f" at {Path(frame['file']).name}:{frame['line']} in {frame['function']}"
    printed = _STACK_DUMP.split(death.output)[0].strip()[-_MOST_OUTPUT:]
    return f"{cause}. Its last output:\n{printed}" if printed else cause
