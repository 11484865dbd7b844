"""Why torch cannot see a GPU that the machine has."""

import grp
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from moeverify.machine.triton_install import is_interpreter_selected

DEVICES = Path("/dev")
VISIBILITY_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True)
class _Vendor:
    name: str
    runtime: str
    # Under /dev: the node that all its GPUs share, and the pattern of each one's own.
    control: str
    cards: str
    selectors: tuple[str, ...]
    container_options: str


_AMD = _Vendor(
    "AMD",
    "ROCm",
    "kfd",
    "dri/renderD*",
    ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "--device /dev/kfd --device /dev/dri",
)
_NVIDIA = _Vendor("NVIDIA", "CUDA", "nvidiactl", "nvidia[0-9]*", ("CUDA_VISIBLE_DEVICES",), "--gpus all")


def unseen_gpus(cuda: str | None, hip: str | None, torch_says: str) -> Iterator[str]:
    """For a torch with these runtimes that sees no GPU. There is nothing to say if the user wanted that."""
    if is_interpreter_selected():
        return
    built_for = _AMD if hip else _NVIDIA if cuda else None
    present = [vendor for vendor in (_AMD, _NVIDIA) if (DEVICES / vendor.control).exists()]
    # A server's other GPU may only drive its screen.
    for vendor in [built_for] if built_for and built_for in present else present:
        if not _is_hidden_on_purpose(vendor):
            reason = _reason(vendor, built_for, torch_says)
            yield f"there is an {vendor.name} driver ({DEVICES / vendor.control}), but torch sees no GPU: {reason}"
    # The CUDA build is PyPI's default, so it is on many machines with no GPU. A ROCm build was chosen.
    if built_for is _AMD and not present and not _is_hidden_on_purpose(_AMD):
        yield (
            f"this torch is for ROCm, but there is no {DEVICES / _AMD.control}. Load the amdgpu driver, or start the "
            f"container with `{_AMD.container_options}`"
        )


def settings_of(names: Sequence[str]) -> str:
    return ", ".join(f"{name}={os.environ[name]!r}" for name in names if name in os.environ)


def _reason(vendor: _Vendor, built_for: _Vendor | None, torch_says: str) -> str:
    if built_for is not vendor:
        build = built_for.runtime if built_for else "the CPU only"
        return f"this torch was built for {build}. Install a {vendor.runtime} build"
    control, cards = DEVICES / vendor.control, sorted(DEVICES.glob(vendor.cards))
    if not _may_open(control):
        return _denied(control)
    if not cards:
        return f"there is no {DEVICES / vendor.cards}. A container needs `{vendor.container_options}`"
    if not any(map(_may_open, cards)):
        return _denied(cards[0])
    if settings := settings_of(vendor.selectors):
        if vendor is _AMD and "ROCR_VISIBLE_DEVICES" in os.environ:
            settings += ". HIP and CUDA count from 0 among the GPUs that ROCR leaves"
        return f"check {settings}. torch says: {torch_says}"
    return f"check that the driver is new enough for this torch's {vendor.runtime}. torch says: {torch_says}"


def _is_hidden_on_purpose(vendor: _Vendor) -> bool:
    """For HIP, CUDA's variable counts only in the absence of its own."""
    overruled = "CUDA_VISIBLE_DEVICES" if vendor is _AMD and "HIP_VISIBLE_DEVICES" in os.environ else None
    return any(os.environ.get(name) in ("", "-1") for name in vendor.selectors if name != overruled)


def _may_open(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def _denied(node: Path) -> str:
    number = node.stat().st_gid
    group = str(number)
    with suppress(KeyError):  # A container does not know the host's groups.
        group = grp.getgrgid(number).gr_name
    advice = f"Join its group, {group}, and log in again. A container needs `--group-add {number}`"
    return f"you may not open {node}. {advice}"
