"""What keeps a run from using the GPUs that torch can see."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from moeverify.child.sandbox import Sandbox
from moeverify.doctor.libraries import Libraries
from moeverify.errors import UsageError
from moeverify.machine.leases import pinning
from moeverify.machine.unseen_gpus import VISIBILITY_VARIABLES, settings_of
from moeverify.records.machine import Gpu
from moeverify.runner.checker import discover_machine


def gpu_settings() -> str:
    return settings_of([*VISIBILITY_VARIABLES, "GPU_MAX_HW_QUEUES", "HSA_OVERRIDE_GFX_VERSION", "TRITON_INTERPRET"])


def unserved_gpus(gpus: Sequence[Gpu], libraries: Libraries) -> Iterator[str]:
    """CUDA can compile for a newer GPU as it loads, and so can a generic ROCm target. A plain one cannot."""
    built_for = [target.partition(":")[0] for target in libraries.built_for]
    if libraries.hip and built_for and not any("generic" in target or "spirv" in target for target in built_for):
        for arch in sorted({gpu.arch for gpu in gpus} - set(built_for)):
            yield f"this torch has no code for {arch}, only for {', '.join(built_for)}. Install a build that has"


def lost_gpus(gpus: Sequence[Gpu], libraries: Libraries) -> Iterator[str]:
    """`gpus` are what a run's child found. The probe, which is a plain process, should have found the same."""
    uuids = libraries.gpu_uuids
    if len(gpus) != len(uuids) or not all(gpu.identity.startswith(it) for gpu, it in zip(gpus, uuids, strict=True)):
        yield (
            f"a plain process sees {_listed(uuids)}, but moeverify's child process sees "
            f"{_listed([gpu.identity for gpu in gpus])}. A run would use what the child sees"
        )


def mispinned_gpus(gpus: Sequence[Gpu]) -> Iterator[str]:
    """Each try imports torch, so there is one. It is of the last GPU, since a pin that is ignored gives the first."""
    for gpu in gpus[-1:]:
        try:
            with closing(Sandbox(pinning(gpu))) as sandbox:
                seen = [found.identity for found in discover_machine(sandbox).gpus]
        except UsageError as error:
            yield f"a worker that is given GPU {gpu.selector} {error}".removesuffix("\nTry `moeverify doctor`")
            return
        if seen != [gpu.identity]:
            yield f"a worker that is given GPU {gpu.selector} ({gpu.identity}) sees {_listed(seen)}"


def _listed(identities: Sequence[str]) -> str:
    if not identities:
        return "no GPU"
    return f"{len(identities)} {'GPU' if len(identities) == 1 else 'GPUs'} ({', '.join(identities)})"
