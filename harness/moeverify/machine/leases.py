"""Sharing GPUs between workers, and between runs, through file locks that die with their holder."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import BaseFileLock, FileLock, Timeout

from moeverify.child.deadline import lock_folder
from moeverify.child.target import GIB
from moeverify.errors import UsageError
from moeverify.records.machine import Gpu, Machine

_HOST_BYTES_PER_WORKER = 2 * GIB
_GPU_BYTES_PER_WORKER = 4 * GIB
_MOST_WORKERS_PER_GPU = 16
# Beyond either, an Instinct GPU's scheduler takes turns among all queues, even idle ones, for milliseconds each.
_AMD_PROCESSES = 11
_AMD_QUEUES = 24
_HIP_QUEUES_PER_PROCESS = 4
_SHARES = 32
# In seconds: how long a case that waits for shares may keep the others waiting behind it.
_FIRST_PATIENCE = 2.0
# The rest is for the workers' contexts and small caches.
_SHARED_FRACTION = 0.8


def worker_count(machine: Machine) -> int:
    """Compiling takes a core and judging takes memory, so the scarcest of the three decides."""
    limits = [machine.cores, machine.memory // _HOST_BYTES_PER_WORKER]
    if machine.gpus:
        limits.append(sum(min(_most_workers(gpu), gpu.memory // _GPU_BYTES_PER_WORKER) for gpu in machine.gpus))
    return max(1, min(limits))


def _most_workers(gpu: Gpu) -> int:
    if not _is_amd(gpu):
        return _MOST_WORKERS_PER_GPU
    # The variable is left as it is, since with fewer queues a kernel on the wrong stream is harder to catch.
    asked = os.environ.get("GPU_MAX_HW_QUEUES", "").strip()
    queues = int(asked) if asked.isdecimal() and int(asked) else _HIP_QUEUES_PER_PROCESS
    # One place is kept for the command's own child, which may live beside the workers'.
    return max(1, min(_AMD_PROCESSES, _AMD_QUEUES // queues) - 1)


def pinning(gpu: Gpu | None) -> dict[str, str]:
    """The variables under which a process sees this GPU alone, or none. ROCR_VISIBLE_DEVICES stays as it is.

    ROCm's profiler, which torch loads, can abort on an entry of -1, and if its three lists differ. Slurm sets the
    last of them, which HIP itself ignores.
    """
    if gpu is not None and not _is_amd(gpu):
        return {"CUDA_VISIBLE_DEVICES": gpu.selector}
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    return dict.fromkeys(names, "" if gpu is None else gpu.selector)


def _is_amd(gpu: Gpu) -> bool:
    return gpu.arch.startswith("gfx")


class Lease:
    """A seat at the least busy GPU, held until released."""

    def __init__(self, gpus: list[Gpu]) -> None:
        # Partitions that share their card's identity take its seats in turn.
        seats = {gpu.identity: itertools.count() for gpu in gpus}
        for gpu in itertools.cycle(gpus):
            if lock := _try_lock(gpu, f"seat-{next(seats[gpu.identity])}"):
                self.gpu, self._seat = gpu, lock
                break

    def release(self) -> None:
        self._seat.release()

    @contextmanager
    def memory(self, size: float) -> Iterator[None]:
        """Wait for this much of the GPU's memory. Asking for all of it keeps every other case off the GPU."""
        wanted = max(1, math.ceil(_SHARES * min(1, size / (_SHARED_FRACTION * self.gpu.memory))))
        patience = _FIRST_PATIENCE
        while True:
            with ExitStack() as held:
                # Only the holder of the turnstile collects shares, so two large cases cannot starve each other.
                with _lock(self.gpu, "turnstile"):
                    busy = self._collect(wanted, held, patience)
                if busy is None:
                    yield
                    return
            # That share's case may hang. The others go on until it ends.
            with _lock(self.gpu, f"share-{busy}"):
                patience *= 2

    def _collect(self, wanted: int, held: ExitStack, patience: float) -> int | None:
        """None once it has them all. Otherwise a share that stayed busy."""
        missing, end = list(range(_SHARES)), time.monotonic() + patience
        while True:
            for share in list(missing):
                if lock := _try_lock(self.gpu, f"share-{share}"):
                    held.callback(lock.release)
                    missing.remove(share)
                    if _SHARES - len(missing) == wanted:
                        return None
            if time.monotonic() > end:
                return missing[0]
            time.sleep(0.02)


def _lock(gpu: Gpu, name: str) -> BaseFileLock:
    return FileLock(lock_folder() / f"{gpu.identity}-{name}.lock", mode=0o666)


def _try_lock(gpu: Gpu, name: str) -> BaseFileLock | None:
    try:
        lock = _lock(gpu, name)
        lock.acquire(blocking=False)
    except Timeout:
        return None
    except OSError as error:
        raise UsageError(f"cannot lock a GPU: {error}. Set MOEVERIFY_LOCK_DIR to a folder that you may write") from None
    return lock
