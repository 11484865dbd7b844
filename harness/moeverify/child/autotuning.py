"""Hooks in Triton that choose an autotuner's config and record what is launched."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from moeverify.hooks.observer import Observer, active_observer
from moeverify.hooks.patching import wraps_attribute

# An autotuner passes over a config that raises one of these.
UNUSABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


def install() -> None:
    wraps_attribute(JITFunction, "run")(_record_launch)
    wraps_attribute(Autotuner, "run")(_choose_config)


def _record_launch(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    observer, tracer = active_observer(), sys.gettrace()
    if is_followed := bool(observer and observer.on_launch):
        sys.settrace(None)  # The launcher's tracer would slow the compiler and the interpreter, and learn nothing.
    try:
        if observer and observer.on_launch and not kwargs.get("warmup"):
            observer.on_launch(function, args, kwargs)
        launched = None if observer and observer.is_dry else original(function, *args, **kwargs)
    except Exception as error:
        if observer and not isinstance(error, UNUSABLE):
            observer.raised.append(error)
        raise
    finally:
        if is_followed:
            sys.settrace(tracer)
    if observer:
        # A descriptor, and a tensor that is read as another dtype, keep theirs in `base`.
        given = (getattr(leaf, "base", leaf) for leaf in tree_leaves((args, kwargs)))
        observer.reached |= {tensor.data_ptr() for tensor in given if hasattr(tensor, "data_ptr")}
        shown = (f"{k}={v}" for k, v in kwargs.items() if isinstance(v, int | str) and k != "warmup")
        observer.launches.setdefault(f"{function.__name__}({', '.join(shown)})")
    return launched


def _choose_config(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    observer = active_observer()
    if observer is None or len(tuner.configs) < 2:
        return original(tuner, *args, **kwargs)
    settings = dict(vars(tuner))
    try:
        if observer.pick is None:
            # The trials leave their traces, but timing them would make the winner a matter of chance.
            vars(tuner).update(cache={}, cache_results=False, do_bench=_run_once)
            return original(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        candidates = list(tuner.prune_configs(kwargs))
        return _run_first_usable(observer, observer.pick, candidates, tuner, lambda: original(tuner, *args, **kwargs))
    finally:
        vars(tuner).pop("do_bench", None)
        vars(tuner).update(
            {k: v for k, v in settings.items() if k in ("configs", "cache", "cache_results", "do_bench")}
        )


def _run_first_usable(observer: Observer, pick: int, candidates: list[Any], tuner: Any, run: Callable[[], Any]) -> Any:
    observer.choices = max(observer.choices, len(candidates))
    first = pick % len(candidates)
    for tried, config in enumerate(candidates[first:] + candidates[:first], start=1):
        tuner.configs = [config]
        description = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
        observer.chosen.setdefault(description)
        try:
            return run()
        except UNUSABLE:
            del observer.chosen[description]
            if tried == len(candidates):
                raise
    return None


def _run_once(trial: Callable[[], None], quantiles: object) -> list[float]:
    trial()
    return [0.0, 0.0, 0.0]
