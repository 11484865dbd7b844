"""Hypotheses on which memory a kernel reads its inputs from, for any op."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from moeverify.causes import Cause
from moeverify.ops.hypothesis import Hypothesis, Scene, inexact
from moeverify.ops.problem import Problem

_ROUTING = ("topk_ids", "topk_weights")


def _dense(view: Tensor) -> tuple[int, ...]:
    return tuple(math.prod(view.shape[axis + 1 :]) for axis in range(view.dim()))


_MISREADINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "read as if contiguous": lambda view: view.as_strided(view.shape, _dense(view)),
    "read with a stride of 1 along the last axis": lambda view: view.as_strided(view.shape, (*view.stride()[:-1], 1)),
    "read with an outer stride that is derived from the next one": lambda view: view.as_strided(
        view.shape, (view.shape[1] * view.stride(1), *view.stride()[1:])
    ),
    "read from the start of the storage, without the offset": lambda view: view.as_strided(
        view.shape, view.stride(), 0
    ),
}


def stride_hypotheses(scene: Scene[Any]) -> Iterator[Hypothesis]:
    views = scene.views()
    for names in _subsets(scene.problem, list(views)):
        for words, misread in _MISREADINGS.items():
            try:
                tensors = {name: misread(views[name]) for name in names}
            except RuntimeError:  # That would leave the tensor's memory.
                continue
            if not all(tensor.is_set_to(views[name]) for name, tensor in tensors.items()):
                yield Hypothesis(Cause.STRIDES_IGNORED, f"{_subject(names)} {words}", _given(scene.problem, tensors))


def stale_hypotheses(scene: Scene[Any]) -> Iterator[Hypothesis]:
    if scene.earlier is None:
        return
    now, before = _tensors(scene.problem), _tensors(scene.earlier)
    for names in _subsets(scene.problem, [name for name in now if now[name].shape == before[name].shape]):
        stale = _given(scene.problem, {name: before[name] for name in names})
        yield Hypothesis(Cause.STALE_INPUT, f"{_subject(names)} remembered from the call before", stale)


def _tensors(problem: Problem[Any]) -> dict[str, Tensor]:
    return {**problem.operands, **{name: getattr(problem.routes, name) for name in _ROUTING}}


def _given(problem: Problem[Any], tensors: dict[str, Tensor]) -> Problem[Any]:
    ids, gates = (tensors.get(name, getattr(problem.routes, name)) for name in _ROUTING)
    routes = replace(problem.routes, topk_ids=ids, topk_weights=gates)
    operands = {name: tensors.get(name, operand) for name, operand in problem.operands.items()}
    return inexact(replace(problem, routes=routes, operands=operands))


def _subsets(problem: Problem[Any], names: list[str]) -> list[tuple[str, ...]]:
    """Each tensor alone, and those that a kernel tends to treat alike."""
    weights = [name for name in problem.case.operands if name not in problem.token_operands]
    families = (problem.token_operands, weights, [*weights, "bias"], _ROUTING, problem.case.operands, names)
    subsets = [*((name,) for name in names), *(tuple(name for name in names if name in family) for family in families)]
    return list(filter(None, dict.fromkeys(subsets)))


def _subject(names: tuple[str, ...]) -> str:
    return f"{names[0]} is" if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]} are"
