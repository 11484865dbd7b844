"""Tasks for a child that has the stand-in for torch."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from moeverify.child.phases import Phase, users_code

failure_watchers = []
warmed_with = []


def warm_up(request=None, **arguments):
    warmed_with.append(arguments)


def facts():
    return {"is_forked": os.getpid() != torch.IMPORTED_BY, "gpus": torch.cuda.device_count(), "warm": warmed_with}


def crash():
    with users_code(Phase.CALLING):
        os.abort()


def build(phase, seconds, pid_file):
    """As a build tool does: through a shell, and in a process group of its own."""
    spin = f"import os, time\nprint(os.getpid(), flush=True)\nend = time.time() + {seconds}\nwhile time.time() < end: 0"
    with users_code(Phase(phase)), Path(pid_file).open("w") as out:
        subprocess.run(["sh", "-c", '"$0" -S -c "$1"; true', sys.executable, spin], stdout=out, process_group=0)
    return "built"


def wait_for(path):
    with users_code(Phase.CALLING):
        while not Path(path).exists():
            time.sleep(0.2)
    return "waited"


def spin():
    with users_code(Phase.CALLING):
        while True:
            pass


def wait_for_a_sleeper():
    with users_code(Phase.CALLING):
        subprocess.run(["sleep", "1000"])


def origin():
    return {"importer": torch.IMPORTED_BY, "own": os.environ.get("OWN"), "folder": str(Path.cwd())}
