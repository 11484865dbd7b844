"""A GPU for Triton whose launches the simulator executes.

Triton compiles as it does for a real card, into its usual cache on disk, which all workers share. Only `driver` is
ours: it hands the assembly to `simulator`, with the bytes and the memory that `arguments` finds for a launch.
Nothing is trusted until the `probes` have passed. Triton stays patched, so the process can do nothing else.
"""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

from moeverify.architectures import Architecture

AroundBuilds = Callable[[], AbstractContextManager[None]]


def start(architecture: Architecture, around_builds: AroundBuilds = nullcontext) -> list[str]:
    """Import Triton for this architecture, give it the simulator, and return the probes that fail."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET", "0") != "0":
        return ["Triton was imported as an interpreter"]
    os.environ["TRITON_INTERPRET"] = "0"
    try:
        import_module(f"{__name__}.driver").install(architecture, around_builds)
        failures: list[str] = import_module(f"{__name__}.probes").failures()
    except Exception as error:
        return [f"the simulator does not fit this Triton: {error!r}"]
    return failures
