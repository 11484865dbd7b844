"""Triton's interpreter, repaired from outside so that it computes what a GPU would.

It keeps Triton's builder, which computes each operation with numpy, and drives it with the compiler's front end.
All that is patched here is Triton's private API. So nothing is trusted until the probes have passed.
Triton takes its mode at import, and stays patched, so this is only for a process that does nothing else.
"""

import os
import sys
from importlib import import_module

from moeverify.architectures import Architecture

_REPAIRS = (
    "language",
    "shortcuts",
    "arithmetic",
    "reductions",
    "descriptors",
    "hints",
    "libdevice",
    "watch",
)


def start(architecture: Architecture) -> list[str]:
    """Import Triton as an interpreter of this architecture, repair it, and return the probes that fail."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        return ["Triton was imported before its interpreter was selected"]
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        for repair in _REPAIRS:
            import_module(f"{__name__}.{repair}").install(architecture)
        failures: list[str] = import_module(f"{__name__}.probes").failures()
    except Exception as error:
        return [f"the repairs do not fit this Triton: {error!r}"]
    return failures
