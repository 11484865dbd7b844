"""The requests in which a child times kernels side by side, and measures the device."""

import gc
from collections import defaultdict
from collections.abc import Collection
from pkgutil import resolve_name
from typing import Any

import torch

from moeverify.execution.checking import finding_of, loaded
from moeverify.execution.exceptions import summary
from moeverify.execution.lanes import KernelLane, Lane, PreparedLane, Uncapturable, kernel_lane
from moeverify.execution.sampling import Stopwatch, sample
from moeverify.execution.search_space import configured
from moeverify.execution.staging import Staged
from moeverify.execution.target import Target
from moeverify.execution.timer import BASELINE, Entrant, MeasureCeilings, Pace, Race, Raced
from moeverify.execution.trial import Trial
from moeverify.execution.work import Work
from moeverify.memory import Poison
from moeverify.ops import parse_case
from moeverify.ops.problem import Problem
from moeverify.outcome import Finding
from moeverify.results.rounds import interval, is_stable, typical
from moeverify.results.timing import EAGER, Ceilings, Timing
from moeverify.verdict.output import Output

# Destroying a half-captured graph may abort the process before it has replied.
_failed_captures: list[Uncapturable] = []


def ceilings(request: MeasureCeilings) -> Ceilings:
    measured: Ceilings = resolve_name(request.pace.stopwatch)().ceilings()
    _free_memory()
    return measured


def race(request: Race) -> Raced:
    try:
        timings = _timings(request.entrants, request.eager, request.with_baseline, request.pace, request.target)
    except Uncapturable as error:
        _failed_captures.append(error)
        return Raced(uncapturable=error.owner, reason=error.reason)
    except Exception as error:
        raise finding_of(error) from None
    _free_memory()
    return Raced(timings)


def _free_memory() -> None:
    """The worker is about to give the GPU up. Besides, a graph collected during a later capture would spoil it."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _timings(
    entrants: list[Entrant], eager: Collection[str], with_baseline: bool, pace: Pace, target: Target
) -> list[Timing]:
    stopwatch: Stopwatch = resolve_name(pace.stopwatch)()
    kernels = _kernel_lanes(entrants, target, stopwatch)
    # All are called before any is captured, so that a workspace which they share has stopped growing.
    for kernel in kernels:
        kernel.call()
    description, baselines = _baseline(kernels[0].problem, stopwatch) if with_baseline else ("", [])
    lanes = [*kernels, *baselines]
    for lane in lanes:
        if lane.owner not in eager:
            lane.capture()
    # Kernels differ in the numerics that they declare, so what has passed for one shows nothing of another.
    passed: defaultdict[tuple[str, str], list[Output]] = defaultdict(list)

    def verify(when: str) -> None:
        for entrant, kernel in zip(entrants, kernels, strict=True):
            kernel.verify(when, passed[entrant.spec, entrant.case_id])

    verify("before timing")
    rounds = sample([lane.batch for lane in lanes], stopwatch.now, pace.seconds)
    verify("after timing")
    for kernel in kernels:
        if isinstance(kernel, PreparedLane):
            kernel.require_work()
    baseline_rounds = rounds[-1] if baselines else []

    def timing(entrant: Entrant, kernel: KernelLane, own: list[list[float]]) -> Timing:
        work = Work.of(kernel.problem, kernel.output_bytes)
        floor = pace.ceilings.floor(work.flops, work.useful_bytes, work.is_fp8) if pace.ceilings else (None, None)
        return Timing(
            microseconds=typical(own),
            flops=work.flops,
            baseline=description,
            baseline_microseconds=typical(baseline_rounds) if baselines else None,
            interval=interval(own),
            is_stable=is_stable(own),
            rounds=own,
            baseline_rounds=baseline_rounds,
            method=kernel.method,
            baseline_method=baselines[0].method if baselines else EAGER,
            useful_bytes=work.useful_bytes,
            floor_microseconds=floor[0],
            limited_by=floor[1],
            config=entrant.config,
            is_launch_only=isinstance(kernel, PreparedLane),
        )

    return list(map(timing, entrants, kernels, rounds))


def _kernel_lanes(entrants: list[Entrant], target: Target, stopwatch: Stopwatch) -> list[KernelLane]:
    """A case is drawn once, and staged once for all the configs of a kernel."""
    problems: dict[str, Problem[Any]] = {}
    staged: dict[tuple[str, str], Staged] = {}
    lanes = []
    for entrant in entrants:
        spec, case_id = entrant.spec, entrant.case_id
        trial = Trial(configured(loaded(spec, target), entrant.config), parse_case(case_id), target)
        if case_id not in problems:
            problems[case_id] = trial.draw()
        if (spec, case_id) not in staged:
            staged[spec, case_id] = trial.stage(problems[case_id], Poison.NAN)
        lanes.append(kernel_lane(trial, problems[case_id], staged[spec, case_id], stopwatch))
    return lanes


def _baseline(problem: Problem[Any], stopwatch: Stopwatch) -> tuple[str, list[Lane]]:
    """Not every op has one, and not every torch has a grouped product for every shape and device."""
    try:
        if not (baseline := problem.baseline()):
            return "none", []
        lane = Lane(BASELINE, baseline.run, stopwatch)
        lane.call()
    except NotImplementedError:
        return "none", []
    except (RuntimeError, Finding) as error:
        return f"none: {(error.message if isinstance(error, Finding) else summary(error)).splitlines()[0]}", []
    return baseline.description, [lane]
