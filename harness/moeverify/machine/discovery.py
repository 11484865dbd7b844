"""Finding the machine's GPUs and software. This runs in a child, because it initialises the GPU runtime."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from moeverify import __version__
from moeverify.child.requests import DiscoverMachine
from moeverify.machine.triton_install import is_interpreter_selected, triton_version
from moeverify.machine.unseen_gpus import unseen_gpus
from moeverify.records.machine import Gpu, Machine


def discover(_: DiscoverMachine) -> Machine:
    selectors = visible_selectors(os.environ, torch.version.hip is not None, _gpu_count())
    return Machine(
        host=platform.node(),
        cores=_cores(),
        memory=_memory(),
        gpus=[describe_gpu(torch.cuda.get_device_properties(i), s) for i, s in enumerate(selectors)],
        versions=versions(),
        unused_gpu="" if selectors else _unused_gpu(),
    )


def versions() -> dict[str, str | None]:
    return {
        "moeverify": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton_version(),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
    }


def visible_selectors(environment: Mapping[str, str], is_rocm: bool, count: int) -> list[str]:
    """For each GPU that torch sees, its entry in the inherited list of visible devices.

    ROCR_VISIBLE_DEVICES filters first and is left alone: the other lists index what remains. HIP skips a repeat.
    """
    listed = (is_rocm and environment.get("HIP_VISIBLE_DEVICES")) or environment.get("CUDA_VISIBLE_DEVICES")
    entries = map(str.strip, listed.split(",")) if listed else map(str, range(count))
    return list(dict.fromkeys(entries))[:count]


def describe_gpu(properties: Any, selector: str) -> Gpu:
    # On ROCm this reads like gfx942:sramecc+:xnack-. On CUDA it is absent, or the product's name.
    reported = getattr(properties, "gcnArchName", "").partition(":")[0]
    arch = reported if reported.startswith("gfx") else f"sm_{properties.major}{properties.minor}"
    # Some cards have no UUID. An AMD card's partitions may share all of these: torch omits the PCI function.
    address = [getattr(properties, f"pci_{part}_id", selector) for part in ("domain", "bus", "device")]
    return Gpu(
        name=properties.name or arch,
        arch=arch,
        memory=properties.total_memory,
        compute_units=properties.multi_processor_count,
        identity="-".join(map(str, (getattr(properties, "uuid", "gpu"), *address))),
        selector=selector,
    )


def _gpu_count() -> int:
    if is_interpreter_selected() or not torch.cuda.is_available():
        return 0
    # Until then torch counts by its own reading of the variables, which on ROCm is not always the runtime's.
    torch.cuda.init()
    return torch.cuda.device_count()


def _unused_gpu() -> str:
    reasons = "; ".join(unseen_gpus(torch.version.cuda, torch.version.hip, _torchs_reason()))
    if not reasons:
        return ""
    return f"NO GPU IS USED, and kernels are interpreted: {reasons}. If you want that, set TRITON_INTERPRET=1."


def _torchs_reason() -> str:
    """It gives one only when it is made to start."""
    if not is_interpreter_selected():
        try:
            torch.cuda.init()
        except Exception as error:
            return " ".join(str(error).split()).rstrip(".")
    return "nothing"


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_limit("cpu.max")
    return max(1, min(cores, quota[0] // quota[1])) if len(quota) == 2 else cores


def _memory() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])


def _cgroup_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # No container, or "max".
        return []
