"""Sharing GPUs between workers, and between runs, through file locks that die with their holder."""

import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from moeverify.errors import UsageError
from moeverify.execution.target import GIB
from moeverify.results.machine import Gpu, Machine

_HOST_BYTES_PER_WORKER = 2 * GIB
_GPU_BYTES_PER_WORKER = 4 * GIB
_MOST_WORKERS_PER_GPU = 16
_SHARES = 32
# The rest is for the workers' contexts and small caches.
_SHARED_FRACTION = 0.8


def worker_count(machine: Machine) -> int:
    """Compiling takes a core and judging takes memory, so the scarcest of the three decides."""
    limits = [machine.cores, machine.memory // _HOST_BYTES_PER_WORKER]
    if machine.gpus:
        limits.append(sum(min(_MOST_WORKERS_PER_GPU, gpu.memory // _GPU_BYTES_PER_WORKER) for gpu in machine.gpus))
    return max(1, min(limits))


def pinning(gpu: Gpu | None) -> dict[str, str]:
    """The variables under which a process sees this GPU alone, or none. ROCR_VISIBLE_DEVICES stays as it is."""
    selector = "-1" if gpu is None else gpu.selector
    names = ["CUDA_VISIBLE_DEVICES"] + ["HIP_VISIBLE_DEVICES"] * (gpu is None or gpu.arch.startswith("gfx"))
    return dict.fromkeys(names, selector)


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
        with ExitStack() as held:
            missing = set(range(_SHARES))
            # Only the holder of the turnstile collects shares, so two large cases cannot starve each other.
            with _lock(self.gpu, "turnstile"):
                while wanted:
                    for share in sorted(missing):
                        if wanted and (lock := _try_lock(self.gpu, f"share-{share}")):
                            held.callback(lock.release)
                            missing.remove(share)
                            wanted -= 1
                    if wanted:
                        time.sleep(0.02)
            yield


def _lock(gpu: Gpu, name: str) -> BaseFileLock:
    folder = Path(os.environ.get("MOEVERIFY_LOCK_DIR") or Path(tempfile.gettempdir(), "moeverify-locks"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # Other users' runs share these GPUs.
    return FileLock(folder / f"{gpu.identity}-{name}.lock", mode=0o666)


def _try_lock(gpu: Gpu, name: str) -> BaseFileLock | None:
    try:
        lock = _lock(gpu, name)
        lock.acquire(blocking=False)
    except Timeout:
        return None
    except OSError as error:
        raise UsageError(f"cannot lock a GPU: {error}. Set MOEVERIFY_LOCK_DIR to a folder that you may write") from None
    return lock
