"""Timing a kernel that has just passed, beside its PyTorch baseline."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moeverify.execution.exceptions import summary
from moeverify.execution.trial import Setting, Trial
from moeverify.interpreter.observer import Observer, observing
from moeverify.operands.poison import Poison
from moeverify.ops.problem import Problem
from moeverify.results.result import Timing

# Twice the largest last-level cache, AMD's 256 MiB.
_FLUSH_BYTES = 1 << 29
_WARM_UP_ROUNDS = 2
_ROUNDS = 20
# Keeps the device busy until the host has queued the whole call, so that launch overhead is not timed.
_HEAD_START_CYCLES = 2_000_000


def time_kernel(trial: Trial, problem: Problem[Any]) -> Timing:
    """The time is that of the fastest among the configs that have passed."""
    staged = trial.stage(problem, Poison.NAN)
    settings = list(trial.called_settings)
    description, baselines = _baseline(problem)

    def kernel_under(setting: Setting) -> Callable[[], object]:
        def run() -> object:
            with observing(Observer(setting.pick)):
                return trial.invoke(staged, setting)

        return run

    with trial.running("timed call", settings[0], Observer()):
        medians = median_microseconds([*map(kernel_under, settings), *baselines])
    baseline = medians[-1] if baselines else None
    return Timing(min(medians[: len(settings)]), problem.case.cost().flops, description, baseline)


def median_microseconds(functions: Sequence[Callable[[], object]]) -> list[float]:
    """Rounds are interleaved, so that drift in the clocks affects all alike. Each call meets a cold cache."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    rounds = []
    for _ in range(_WARM_UP_ROUNDS + _ROUNDS):
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in functions]
        for function, (start, end) in zip(functions, events, strict=True):
            flush.zero_()
            torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            function()
            end.record()
        torch.cuda.synchronize()
        rounds.append([1000 * start.elapsed_time(end) for start, end in events])
    return [statistics.median(samples) for samples in zip(*rounds[_WARM_UP_ROUNDS:], strict=True)]


def _baseline(problem: Problem[Any]) -> tuple[str, list[Callable[[], object]]]:
    try:
        baseline = problem.baseline()
        baseline.run()
    except RuntimeError as error:  # Not every torch has a grouped product for every shape and device.
        return f"none: {summary(error).splitlines()[0]}", []
    return baseline.description, [baseline.run]
