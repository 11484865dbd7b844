"""Hooks in Triton that compile each launch, under each of an autotuner's configs, in place of running it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from moeverify.architectures import Architecture
from moeverify.compiling.blanks import forget_values
from moeverify.compiling.resources import measured
from moeverify.execution.autotuning import UNUSABLE
from moeverify.execution.exceptions import summary
from moeverify.interpreter.patching import wraps_attribute
from moeverify.results.build import Build, Flag

_TWO_GIB = 1 << 31


@dataclass
class Capture:
    """The launches of one call."""

    architecture: Architecture
    # By the address of their storage: the kernel's inputs, and those of them that hold routing.
    inputs: set[int] = field(default_factory=set)
    routing: set[int] = field(default_factory=set)
    over_2gib: bool = False
    on_progress: Callable[[], None] = lambda: None
    # By what tells their code apart.
    builds: dict[object, Build] = field(default_factory=dict)
    is_autotuning: bool = False
    # The launch behind each error that was raised, which the launcher may have caught.
    errors: dict[BaseException, Build] = field(default_factory=dict)


_active: list[Capture] = []


def install() -> None:
    wraps_attribute(JITFunction, "run")(_compile_launch)
    wraps_attribute(Autotuner, "run")(_compile_configs)
    Tensor.ptr_range = _pointer_range  # type: ignore[attr-defined]


@contextmanager
def capturing(capture: Capture) -> Iterator[None]:
    _active.append(capture)
    try:
        yield
    finally:
        _active.pop()


def _compile_launch(original: Any, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """It raises what a real launch would, so a launcher that falls back to a smaller tile does so here too."""
    capture = _active[-1]
    config = _config(function, args, kwargs)
    launch = Build(function.__name__, config, over_2gib=capture.over_2gib, is_autotuned=capture.is_autotuning)
    try:
        compiled = original(function, *args, grid=grid, warmup=True, **kwargs)
    except Exception as error:
        failed = replace(launch, lds_limit=capture.architecture.lds, flags=[Flag.FAILED.value], error=summary(error))
        capture.errors[error] = capture.builds.setdefault((launch.name, config), failed)
        raise
    if compiled.hash not in capture.builds:
        capture.builds[compiled.hash] = measured(launch, compiled, capture.architecture)
        capture.on_progress()
    build = capture.builds[compiled.hash]
    if Flag.OVER_LDS in build.flags and not warmup:
        refusal = OutOfResources(build.lds, build.lds_limit, "shared memory")
        capture.errors[refusal] = build
        raise refusal
    for tensor in _tensors((*args, *kwargs.values())):
        if tensor.untyped_storage().data_ptr() not in capture.inputs:
            forget_values(tensor)
    return compiled


def _compile_configs(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    capture, configs = _active[-1], tuner.configs
    if len(configs) < 2:
        return original(tuner, *args, **kwargs)
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    usable, errors = [], []
    try:
        capture.is_autotuning = True
        for config in list(tuner.prune_configs(kwargs)):
            tuner.configs = [config]
            try:
                usable.append(original(tuner, *args, **kwargs))
            except UNUSABLE as error:
                errors.append(error)
    finally:
        tuner.configs, capture.is_autotuning = configs, False
    if not usable:
        raise errors[0]
    return usable[0]


def _pointer_range(tensor: Tensor) -> int:
    """AMD's backend asks this of each pointer, if it can, to choose between buffer and global instructions."""
    storage, capture = tensor.untyped_storage(), _active[-1]
    return _TWO_GIB if capture.over_2gib and storage.data_ptr() not in capture.routing else storage.nbytes()


def _config(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    given = {**dict(zip(function.arg_names, args, strict=False)), **kwargs}
    at_run_time = {parameter.name for parameter in function.params if not parameter.is_constexpr}
    return ", ".join(f"{name}={_text(value)}" for name, value in given.items() if name not in at_run_time)


def _text(value: Any) -> str:
    """Without addresses, which would differ from run to run."""
    return str(getattr(value, "__name__", type(value).__name__ if " at 0x" in str(value) else value))


def _tensors(values: tuple[Any, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(tuple(value))
        elif torch.is_tensor(
            tensor := getattr(value, "base", value)
        ):  # Descriptors and reinterpreted tensors have one.
            yield tensor
