"""Whether a process that has imported torch may be forked.

A forked child keeps only the thread that forked. A runtime that has started others then waits for them for ever, or
finds no GPU.
"""

import os
import sys
from dataclasses import dataclass

import psutil

from moeverify.child.requests import Request

# The fork server keeps its reason here when it starts again without torch, so its children know it too.
HAZARD_VARIABLE = "_MOEVERIFY_FORK_HAZARD"


def fork_hazard() -> str:
    """Why this process must not be forked, or nothing."""
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized() or _has_open("/dev/kfd"):
        return "importing torch starts the GPU's runtime"
    # The CUDA build has an idle thread on some machines, and its children do without it.
    if psutil.Process().num_threads() > 1 and not torch.version.cuda:
        return "importing torch starts threads"
    return ""


@dataclass(frozen=True)
class AskForkHazard(Request[str]):
    served_by = f"{__name__}:known_hazard"


def known_hazard(_: AskForkHazard | None = None) -> str:
    """In a child: why it had to import torch for itself, or nothing."""
    return os.environ.get(HAZARD_VARIABLE, "")


def _has_open(device: str) -> bool:
    """psutil lists only regular files."""
    return any(os.path.realpath(entry) == device for entry in list(os.scandir("/proc/self/fd")))
