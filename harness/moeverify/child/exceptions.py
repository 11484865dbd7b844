"""What it means when a kernel raises."""

import re
import traceback
from pathlib import Path
from types import FrameType

import torch

from moeverify.child.blame import is_kernels_code, is_users_file
from moeverify.outcome import NEEDS_GPU, Finding, Status

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)
_NO_DISK = re.compile(r"No space left on device|Disk quota exceeded|Read-only file system")
_NO_GPU = re.compile(
    r"not compiled with CUDA|No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|Expected a cuda device"
    r"|requires CUDA support|instantiate dummy base class|no pinned memory allocator|Cannot get CUDA generator"
    r"|Cannot access accelerator device|NVTX functions not installed"
    # The runtime's own words, where torch was built for a GPU that is absent or hidden.
    r"|no (CUDA|ROCm)-capable device is detected|driver version is insufficient"
    # An extension's op that has only a GPU kernel.
    r"|Could not run '(?!aten::)[\w:.]+' with arguments from the 'CPU' backend"
)
_TORCH_LACKS = re.compile(r"""aten::|^"\w+" not implemented for '""")
# torch appends this to every error of the device.
_DEBUGGING_ADVICE = re.compile(
    r"^(Search for `|(CUDA|HIP) kernel errors might be|For debugging consider|Compile with `TORCH_USE).*\n?",
    re.MULTILINE,
)
_MOST_TEXT = 1500
_MOST_TRACEBACK = 8000
_HARNESS = str(Path(__file__).parents[1]) + "/"
_EVALUATOR = _HARNESS + "interpreter/evaluation.py"


class OutOfMemory(Finding):
    def __init__(self, error: BaseException) -> None:
        super().__init__(Status.INVALID, f"out of memory: {summary(error)}")


class RaisedInInterpreter(Finding):
    """An error that is the kernel's only if Triton's compiler rejects the kernel too."""


def finding_for_exception(error: BaseException, interpreted: bool) -> Finding:
    if isinstance(error, Finding):
        return error
    if shortage := machines_fault(error):
        return shortage
    if interpreted and needs_gpu(error):
        return Finding(Status.UNSUPPORTED, f"the kernel {NEEDS_GPU}: {summary(error)}")
    if _is_refusal(error):
        return Finding(Status.UNSUPPORTED, f"refused with {summary(error)}")
    kind = RaisedInInterpreter if interpreted and _may_be_the_interpreters(error) else Finding
    return kind(Status.ERROR, f"raised {summary(error)}", traceback=traceback_of(error))


def only_raised_here(errors: list[Exception]) -> Exception | None:
    """The first that a GPU would not have raised. There the launch would go on, so catching it proves nothing."""
    return next((error for error in errors if isinstance(error, Finding) or type(error).__name__ == "FalseHint"), None)


def traceback_of(error: BaseException) -> str:
    """As Python prints it, less the harness's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not _is_machinery(frame.filename)]
    return _middle_cut("".join(report.format()).strip(), _MOST_TRACEBACK)


def _is_machinery(path: str) -> bool:
    return path.startswith(_HARNESS) or path.endswith("/triton/compiler/code_generator.py")


def _is_refusal(error: BaseException) -> bool:
    """torch raises NotImplementedError too, as for a product of bools. Only the kernel's own is a refusal."""
    if not isinstance(error, NotImplementedError) or _TORCH_LACKS.search(_text(error)):
        return False
    innermost = _frames(error)[-1]
    # An op of the user's own, written in C++, leaves no frame but that of torch's call to it.
    op = innermost.f_locals.get("self")
    is_own_op = isinstance(op, torch._ops.OpOverload) and op.namespace != "aten"
    return is_own_op or is_users_file(innermost.f_code.co_filename)


def _may_be_the_interpreters(error: BaseException) -> bool:
    """A false hint or a failed static assertion is the kernel's own doing."""
    is_evaluating = any(frame.f_code.co_filename == _EVALUATOR for frame in _frames(error))
    return is_evaluating and type(error).__name__ not in ("FalseHint", "CompileTimeAssertionFailure")


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def machines_fault(error: BaseException) -> Finding | None:
    """Compilers write to their caches, and pass the system's complaint on as text."""
    if is_out_of_memory(error):
        return OutOfMemory(error)
    if _NO_DISK.search(text := summary(error)):
        return Finding(Status.INVALID, f"a disk is full or read-only: {text}")
    return None


def needs_gpu(error: BaseException) -> bool:
    return bool(_NO_GPU.search(_text(error)))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(_text(error)))


def summary(error: BaseException) -> str:
    """The exception, its root cause, and the last line of the user's own code that it passed through."""
    text = _clipped(error)
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    if len(chain) > 1:
        text += f"\ncaused by {_clipped(chain[-1])}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_kernels_code(frame.filename)]
    if frames:
        text += f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno} in {frames[-1].name})"
    return text


def _clipped(error: BaseException) -> str:
    text = _middle_cut(_DEBUGGING_ADVICE.sub("", _text(error)).strip(), _MOST_TEXT)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _middle_cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raises)"
