"""The wrapper that saves one call of a user's own program."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeverify.bundles.judging import arch_of
from moeverify.child.given import CapturedCall, op_of
from moeverify.child.loading import LoadedKernel
from moeverify.child.staging import input_hashes
from moeverify.declaration import Declaration
from moeverify.errors import UsageError, unknown
from moeverify.machine.discovery import versions
from moeverify.memory import Geometry, as_bits
from moeverify.outcome import Finding
from moeverify.records.bundle import CAPTURED, Manifest, write_bundle


def capturing(function: Callable[..., Any], path: str, when: int | Callable[..., bool]) -> Callable[..., Any]:
    spec = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', type(function).__name__)}"
    kernel, signature, calls = LoadedKernel.of(spec, function), inspect.signature(function), itertools.count(1)
    if not callable(when) and not (isinstance(when, int) and when >= 1):
        raise UsageError(f"when must be a function, or a call's number counted from 1, not {when!r}")
    if kernel.declaration.layouts:
        raise UsageError(f"{spec} declares layouts, but only operands in logical order can be captured")
    asked = list(inspect.signature(when).parameters) if callable(when) else []
    for name in asked:
        if name not in kernel.signature:
            raise unknown(f"argument of {spec}, for `when`:", name, kernel.signature)
    is_done = False

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_done
        # Nothing can be copied to the host while a graph is being captured.
        if is_done or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return function(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if not (when(**{name: bound.arguments[name] for name in asked}) if callable(when) else next(calls) == when):
            return function(*args, **kwargs)
        is_done, saved = True, None
        with _warning_instead(path):
            saved = _Saved(Path(path), kernel, {n: v for n, v in bound.arguments.items() if n in kernel.parameters})
        returned = function(*args, **kwargs)
        with _warning_instead(path):
            if saved:
                saved.add_output(bound.arguments["out"] if kernel.takes_out else returned)
        return returned

    return wrapper


class _Saved:
    """It is written before the call too, so that a crash leaves the arguments behind."""

    def __init__(self, path: Path, kernel: LoadedKernel, arguments: dict[str, Any]) -> None:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        kept = {name: value for name, value in arguments.items() if _is_plain(value)}
        kept |= {name: _on_host(tensor) for name, tensor in tensors.items()}
        declared: Declaration = kernel.declaration
        geometries = {name: Geometry.of(tensor) for name, tensor in tensors.items()}
        self._capture = CapturedCall(op_of(kept, declared.op), kept, geometries, [])
        case = None
        with suppress(UsageError, Finding):  # `repro` will say what is wrong with them.
            case = self._capture.given().problem.case.id
        self._manifest = Manifest(
            kernel.spec,
            case,
            arch=arch_of(tensors),
            environment={"versions": versions()},
            numerics={
                "accumulate": declared.accumulate,
                "extra_roundings": declared.extra_roundings,
                **declared.conventions.departures,
            },
            input_hashes=input_hashes(kept),
        )
        self._path = _claimed(path)
        self._write()

    def add_output(self, returned: object) -> None:
        parts = returned if isinstance(returned, tuple | list) else [returned]
        self._capture = replace(self._capture, output=[_on_host(part) for part in parts if isinstance(part, Tensor)])
        self._write()

    def _write(self) -> None:
        described, tensors = self._capture.stored()
        write_bundle(self._path, replace(self._manifest, capture=described), {CAPTURED: tensors})


def _on_host(tensor: Tensor) -> Tensor:
    return as_bits(tensor.detach()).to("cpu", memory_format=torch.contiguous_format, copy=True).view(tensor.dtype)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int) for item in value)
    return value is None or isinstance(value, bool | int | float | str)


def _claimed(path: Path) -> Path:
    """The first free one of name.zip, name-2.zip and so on, since several ranks may be given one path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        candidate = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        with suppress(FileExistsError):
            candidate.touch(exist_ok=False)
            return candidate
    raise AssertionError


@contextmanager
def _warning_instead(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"moeverify could not capture the call to {path}: {error}", RuntimeWarning, stacklevel=4)
