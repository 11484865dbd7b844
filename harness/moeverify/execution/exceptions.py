"""What it means when a kernel raises."""

import re
import traceback
from pathlib import Path

import torch

from moeverify.execution.blame import is_users_file
from moeverify.outcome import Finding, Status

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)
_NO_DISK = re.compile(r"No space left on device|Disk quota exceeded|Read-only file system")
_NO_GPU = re.compile(
    r"not compiled with CUDA|No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|Expected a cuda device"
)
# torch appends this to every error of the device.
_DEBUGGING_ADVICE = re.compile(
    r"^(Search for `|(CUDA|HIP) kernel errors might be|For debugging consider|Compile with `TORCH_USE).*\n?",
    re.MULTILINE,
)
_MOST_TEXT = 1500


class OutOfMemory(Finding):
    def __init__(self, error: BaseException) -> None:
        super().__init__(Status.INVALID, f"out of memory: {summary(error)}")


def finding_for_exception(error: BaseException, interpreted: bool) -> Finding:
    if isinstance(error, Finding):
        return error
    if shortage := machines_fault(error):
        return shortage
    if isinstance(error, NotImplementedError):
        return Finding(Status.UNSUPPORTED, f"refused with {summary(error)}")
    if interpreted and needs_gpu(error):
        return Finding(Status.UNSUPPORTED, f"the kernel needs a GPU: {summary(error)}")
    return Finding(Status.ERROR, f"raised {summary(error)}")


def machines_fault(error: BaseException) -> Finding | None:
    """Compilers write to their caches, and pass the system's complaint on as text."""
    if is_out_of_memory(error):
        return OutOfMemory(error)
    if _NO_DISK.search(text := summary(error)):
        return Finding(Status.INVALID, f"a disk is full or read-only: {text}")
    return None


def needs_gpu(error: BaseException) -> bool:
    return bool(_NO_GPU.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def summary(error: BaseException) -> str:
    """The exception, its root cause, and the last line of the user's own code that it passed through."""
    text = _clipped(error)
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    if cause is not error:
        text += f"\ncaused by {_clipped(cause)}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    if frames:
        text += f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno} in {frames[-1].name})"
    return text


def _clipped(error: BaseException) -> str:
    text = _DEBUGGING_ADVICE.sub("", str(error)).strip()
    if len(text) > _MOST_TEXT:
        text = f"{text[: _MOST_TEXT // 2]} [...] {text[-_MOST_TEXT // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
