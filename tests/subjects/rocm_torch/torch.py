"""A stand-in for a GPU build of torch, as far as importing it and listing GPUs go. $STAND_IN lists its quirks."""

import os
import re
import sys
import threading
from types import SimpleNamespace

QUIRKS = os.environ.get("STAND_IN", "").split()
IMPORTED_BY = os.getpid()
CARDS = ["0", "1"]

__version__ = "2.13.0"
version = SimpleNamespace(cuda="13.0", hip=None) if "cuda" in QUIRKS else SimpleNamespace(cuda=None, hip="7.14")


def _abort(reason):
    print(f"agent.cpp] {reason}", *["    @ 0x7f0000000000 (unknown)"] * 40, sep="\n", file=sys.stderr, flush=True)
    os.abort()


def _read_lists_as_the_profiler_does():
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    lists = {name: os.environ[name].split(",") for name in names if os.environ.get(name)}
    for name, entries in lists.items():
        for entry in entries:
            if not re.fullmatch(r"\d+|GPU-.+", entry):
                _abort(f"Sequence '{entry}' in {name}={os.environ[name]} not recognized.")
        first = next(iter(lists))
        if set(entries) != set(lists[first]):
            _abort(f"Conflicting visibility of agent-2 between {first} and {name}.")


def _visible():
    is_forked = os.getpid() != IMPORTED_BY
    if is_forked and ("blind_after_fork" in QUIRKS or (version.hip and "thread" in QUIRKS)):
        return []
    listed = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if listed is None or "ignores_lists" in QUIRKS:
        return CARDS
    return [entry for entry in listed.split(",") if entry in CARDS]


def _init():
    if not _visible():
        raise RuntimeError("No HIP GPUs are available")


def _properties(index):
    card = _visible()[index]
    place = {"uuid": f"card{card}", "pci_domain_id": 0, "pci_bus_id": int(card), "pci_device_id": 0}
    return SimpleNamespace(
        name="stand-in", gcnArchName="gfx950", total_memory=1 << 38, multi_processor_count=1, **place
    )


cuda = SimpleNamespace(
    init=_init,
    is_initialized=lambda: "started" in QUIRKS,
    is_available=lambda: bool(_visible()),
    device_count=lambda: len(_visible()),
    get_device_properties=_properties,
    get_arch_list=lambda: ["gfx950"],
)

_read_lists_as_the_profiler_does()
if "thread" in QUIRKS:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
