"""The requests in which a child times kernels side by side, and measures the device."""

import gc
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from moeverify.bench.contenders import Contender, KernelContender, PreparedContender, Uncapturable, kernel_contender
from moeverify.bench.sampling import Stopwatch, sample
from moeverify.bench.timer import BASELINE, Entrant, MeasureCeilings, Pace, Race, Raced
from moeverify.cases.case import Case
from moeverify.child.checking import finding_of, loaded
from moeverify.child.exceptions import summary
from moeverify.child.loading import configured
from moeverify.child.staging import Staged
from moeverify.child.target import Target
from moeverify.child.trial import Trial
from moeverify.formats import format_named
from moeverify.memory import Poison
from moeverify.ops import parse_case
from moeverify.ops.problem import Problem
from moeverify.oracle.output import Output
from moeverify.outcome import Finding
from moeverify.records.rounds import interval, is_stable, typical
from moeverify.records.timing import EAGER, Ceilings, Timing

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
    kernels = _kernel_contenders(entrants, target, stopwatch)
    # All are called before any is captured, so that a workspace which they share has stopped growing.
    for kernel in kernels:
        kernel.call()
    description, baselines = _baseline(kernels[0].problem, stopwatch) if with_baseline else ("", [])
    contenders = [*kernels, *baselines]
    for contender in contenders:
        if contender.owner not in eager:
            contender.capture()
    # Kernels differ in the numerics that they declare, so what has passed for one shows nothing of another.
    passed: defaultdict[tuple[str, str], list[Output]] = defaultdict(list)

    def verify(when: str) -> None:
        for entrant, kernel in zip(entrants, kernels, strict=True):
            kernel.verify(when, passed[entrant.spec, entrant.case_id])

    verify("before timing")
    rounds = sample([contender.batch for contender in contenders], stopwatch.now, pace.seconds)
    verify("after timing")
    for kernel in kernels:
        if isinstance(kernel, PreparedContender):
            kernel.require_work()
    baseline_rounds = rounds[-1] if baselines else []

    def timing(entrant: Entrant, kernel: KernelContender, own: list[list[float]]) -> Timing:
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
            is_launch_only=isinstance(kernel, PreparedContender),
        )

    return list(map(timing, entrants, kernels, rounds))


def _kernel_contenders(entrants: list[Entrant], target: Target, stopwatch: Stopwatch) -> list[KernelContender]:
    """A case is drawn once for kernels of like conventions, and staged once for all the configs of a kernel."""
    problems: dict[tuple[str, str], Problem[Any]] = {}
    staged: dict[tuple[str, str], Staged] = {}
    contenders = []
    for entrant in entrants:
        spec, case_id = entrant.spec, entrant.case_id
        trial = Trial(configured(loaded(spec, target), entrant.config), parse_case(case_id), target)
        if (key := (case_id, repr(trial.conventions))) not in problems:
            problems[key] = trial.draw()
        if (spec, case_id) not in staged:
            staged[spec, case_id] = trial.stage(problems[key], Poison.NAN)
        contenders.append(kernel_contender(trial, problems[key], staged[spec, case_id], stopwatch))
    return contenders


def _baseline(problem: Problem[Any], stopwatch: Stopwatch) -> tuple[str, list[Contender]]:
    """Not every op has one, and not every torch has a grouped product for every shape and device."""
    try:
        if not (baseline := problem.baseline()):
            return "none", []
        contender = Contender(BASELINE, baseline.run, stopwatch)
        contender.call()
    except NotImplementedError:
        return "none", []
    except (RuntimeError, Finding) as error:
        return f"none: {(error.message if isinstance(error, Finding) else summary(error)).splitlines()[0]}", []
    return baseline.description, [contender]


@dataclass(frozen=True)
class Work:
    """The arithmetic and the memory traffic that a problem really needs, under the routing that it drew."""

    flops: int
    # Each needed input read once, and each output written once.
    useful_bytes: int
    is_fp8: bool

    @staticmethod
    def of(problem: Problem[Any], output_bytes: int) -> "Work":
        case, routes = problem.case, problem.routes
        is_fp8 = any(format_named(name).is_fp8 for name in case.formats) and all(
            format_named(name).promoted_every for name in case.formats
        )
        if not routes.topk_ids.numel():  # Not every op routes its tokens.
            inputs = sum(operand.nbytes for operand in problem.operands.values())
            return Work(case.cost().flops, inputs + output_bytes, is_fp8)
        routing = routes.topk_ids.nbytes + (routes.topk_weights.nbytes if problem.applies_gates else 0)
        operands = problem.operands.items()
        return Work(
            case.cost().flops * int(routes.live.sum()) // case.routes,
            sum(_needed_bytes(problem, name, operand) for name, operand in operands) + routing + output_bytes,
            is_fp8,
        )


def _needed_bytes(problem: Problem[Any], name: str, operand: Tensor) -> int:
    """FP4 is stored two to a byte, so a tensor's own size counts it rightly."""
    case: Case = problem.case
    live = problem.routes.live
    if name in problem.token_operands:
        needed = live if operand.shape[:-1].numel() == case.routes else live.any(1)
        return operand.nbytes * int(needed.sum()) // needed.numel()
    if operand.shape[:1] == (case.E,):
        return operand.nbytes * len(torch.unique(problem.routes.topk_ids[live])) // case.E
    return operand.nbytes
