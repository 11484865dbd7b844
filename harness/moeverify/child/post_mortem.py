"""Explaining the output on which a trial failed."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeverify.cases.case import FAR_LAYOUTS
from moeverify.child.staging import by_sorted_row
from moeverify.child.trial import Call, Trial
from moeverify.explain.explain import explain
from moeverify.memory import Poison
from moeverify.ops.hypothesis import Scene, varied
from moeverify.ops.problem import Problem
from moeverify.oracle.allowed import in_full
from moeverify.oracle.output import Arrays, Output
from moeverify.outcome import Finding
from moeverify.records.result import Explanation


def post_mortem(trial: Trial, causes: Iterable[str]) -> Explanation | None:
    if trial.rejected is None:
        return None
    call, problem = trial.rejected
    presented = problem.presented_to(trial.kernel.parameters)
    scene = Scene(
        presented,
        trial.numerics,
        problem.output_form(trial.kernel.parameters),
        call.output,
        trial.sorted_rows(problem),
        trial.earlier and trial.earlier.presented_to(trial.kernel.parameters),
        partial(_views, trial, problem, call.poison or Poison.JUNK),
        call.observer.stored_by,
    )

    def without_poison() -> Scene[Any] | None:
        calm = varied(problem, unread=lambda self: {})
        output = _repeated_on(calm, trial, call, problem)
        return replace(scene, output=output, views=partial(_views, trial, calm, Poison.JUNK)) if output else None

    # The interpreter has seen the cause itself, and has marked what it spoilt.
    return explain(scene, partial(trial.expected, problem), () if call.observer.hazards else causes, without_poison)


def debugger_names(trial: Trial) -> dict[str, Any]:
    problem = trial.rejected[1] if trial.rejected else trial.draw()
    names = {"kernel": trial.kernel.function, "arguments": trial.stage(problem, Poison.NAN).arguments}
    if trial.rejected is None:
        return names
    output, form = trial.rejected[0].output, problem.output_form(trial.kernel.parameters)
    found = {"output": output.values, "scales": output.scales}
    found |= output.named if isinstance(output, Arrays) else {}
    found |= in_full(output, form, trial.expected(problem)) if problem.case.has_bounds else {}
    return {**names, **{name: value for name, value in found.items() if value is not None}}


def _repeated_on(calm: Problem[Any], trial: Trial, call: Call, problem: Problem[Any]) -> Output | None:
    """None unless the NaNs come back when the call is repeated as it was, so that only the poison differs."""
    if call.poison is not Poison.NAN:
        return None
    try:
        again = trial.call(problem, trial.stage(problem, Poison.NAN), call.setting, call.label).output
        if again.values.dtype != call.output.values.dtype or not torch.equal(_nans(again), _nans(call.output)):
            return None
        return trial.call(calm, trial.stage(calm, Poison.JUNK), call.setting, call.label).output
    except Finding:
        return None


def _nans(output: Output) -> Tensor:
    return output.values.isnan()


def _views(trial: Trial, problem: Problem[Any], poison: Poison) -> dict[str, Tensor]:
    if trial.case.layout in FAR_LAYOUTS:
        return {}
    reordered = {*trial.preshuffled, *by_sorted_row(trial.kernel, problem)}
    return {name: view for name, view in trial.stage(problem, poison).views().items() if name not in reordered}
