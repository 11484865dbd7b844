"""Hypotheses on how a kernel misreads its inputs, for any op: gates, ids, sorted rows, strides and stale memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeverify.ops.hypothesis import (
    TILES,
    Hypothesis,
    Scene,
    Strength,
    expert_maps,
    inexact,
    tails,
    with_gates,
    with_ids,
    with_zero_gates_applied,
)
from moeverify.ops.problem import Problem
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS
from moeverify.routing.routes import Routes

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


def input_hypotheses(scene: Scene[Any]) -> Iterator[Hypothesis]:
    case = scene.problem.case
    # An op that is compared exactly may not read the routing at all.
    if case.has_bounds or "topk_weights" in case.operands:
        yield from _of_gates(scene)
    if case.has_bounds or "topk_ids" in case.operands:
        yield from _of_ids(scene)
    for family in (_of_strides, _of_stale_memory, _of_sorted_rows):
        yield from family(scene)


def _of_gates(scene: Scene[Any]) -> Iterator[Hypothesis]:
    problem, gates = scene.problem, scene.problem.routes.topk_weights
    if not problem.applies_gates:
        return
    if (gates == 0).any() and any(problem.operands[name].isnan().any() for name in problem.token_operands):
        words = "NaN under a zero gate is multiplied by it, not left out"
        yield Hypothesis(Cause.SPECIAL_VALUES, words, with_zero_gates_applied(problem))
    changes = {
        "every gate is taken to be 1": (Cause.GATES_IGNORED, torch.ones_like(gates)),
        "each route is multiplied by the square of its gate": (Cause.GATES_TWICE, gates * gates),
        "a token's first gate is applied to all of its routes": (Cause.WRONG_GATES, gates[:, :1].expand_as(gates)),
        "a token's last gate is applied to all of its routes": (Cause.WRONG_GATES, gates[:, -1:].expand_as(gates)),
        "a token's gates are applied in reverse order": (Cause.WRONG_GATES, gates.flip(1)),
        "the gates are read as [top_k, T]": (Cause.WRONG_GATES, gates.reshape(gates.shape[::-1]).T),
        "the flat gates are indexed by token, not by route": (
            Cause.WRONG_GATES,
            gates.flatten()[: len(gates), None].expand_as(gates),
        ),
        "a negative gate is taken for zero": (Cause.WRONG_GATES, gates.clamp(min=0)),
        "the gates lose their signs": (Cause.WRONG_GATES, gates.abs()),
        "a token's gates are divided by their sum": (Cause.WRONG_GATES, gates / gates.sum(1, keepdim=True)),
        **{f"the gates are {narrow.words}": (narrow.cause, narrow(gates).float()) for narrow in NARROWINGS},
    }
    for words, (cause, changed) in changes.items():
        if not torch.equal(changed, gates):
            yield Hypothesis(cause, words, inexact(with_gates(problem, changed)))


def _of_ids(scene: Scene[Any]) -> Iterator[Hypothesis]:
    problem, routes = scene.problem, scene.problem.routes
    ids, last = routes.topk_ids, routes.num_experts - 1
    for words, table in expert_maps(problem):
        moved = torch.where(routes.live, table[ids.long().clamp(0, last)], ids)
        words = f"the routes of expert e go to expert {words}"
        # If an earlier call was right, its routing may be what this one has, and only look so.
        strength = Strength.UNPROVEN if scene.earlier else Strength.ORDINARY
        yield Hypothesis(Cause.WRONG_EXPERT, words, with_ids(problem, moved), strength=strength)
    if "slot" in scene.form.axes:  # A lost route leaves its row unwritten, and a dropped one is not judged.
        return
    for kind, dropped in (("-1", ids < 0), ("E and beyond", ids > last)):
        if dropped.any():
            for words, expert in (("first", 0), ("last", last)):
                used = with_ids(problem, ids.masked_fill(dropped, expert))
                yield Hypothesis(Cause.DROPPED_ROUTES_USED, f"ids of {kind} go to the {words} expert", used)
    for words, lost in _lost_routes(routes, scene.earlier.case.T if scene.earlier else 0):
        if (lost & routes.live).any() and (~lost & routes.live).any():
            yield Hypothesis(Cause.ROUTES_LOST, words, with_ids(problem, ids.masked_fill(lost, -1)))


def _of_sorted_rows(scene: Scene[Any]) -> Iterator[Hypothesis]:
    """The typical faults of the routing form."""
    if scene.sorted_rows and scene.problem.case.routes:
        for fault in scene.sorted_rows.misroutings(scene.problem.case):
            if misrouted := scene.problem.misrouted(fault):
                yield Hypothesis(fault.cause, fault.words, misrouted)


def _of_strides(scene: Scene[Any]) -> Iterator[Hypothesis]:
    views = scene.views()
    for names in _subsets(scene.problem, list(views)):
        for words, misread in _MISREADINGS.items():
            try:
                tensors = {name: misread(views[name]) for name in names}
            except (RuntimeError, IndexError):  # That would leave the tensor's memory, or it has no second axis.
                continue
            if not all(tensor.is_set_to(views[name]) for name, tensor in tensors.items()):
                yield Hypothesis(Cause.STRIDES_IGNORED, f"{_subject(names)} {words}", _given(scene.problem, tensors))


def _of_stale_memory(scene: Scene[Any]) -> Iterator[Hypothesis]:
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
    weights = [name for name in problem.operands if name not in (*problem.token_operands, "bias")]
    families = (problem.token_operands, weights, [*weights, "bias"], _ROUTING, problem.case.operands, names)
    subsets = [*((name,) for name in names), *(tuple(name for name in names if name in family) for family in families)]
    return list(filter(None, dict.fromkeys(subsets)))


def _subject(names: tuple[str, ...]) -> str:
    return f"{names[0]} is" if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]} are"


def _lost_routes(routes: Routes, earlier_tokens: int) -> Iterator[tuple[str, Tensor]]:
    ids = routes.topk_ids
    (tokens, top_k), device = ids.shape, ids.device
    token, slot = torch.arange(tokens, device=device)[:, None], torch.arange(top_k, device=device)
    for kept in {top_k - 1, *_powers_of_two_below(top_k)}:
        yield f"slots from {kept} on add nothing", (slot >= kept).expand_as(ids)
    for kept in {tokens - 1, earlier_tokens, *tails(tokens), *_powers_of_two_below(tokens)[4:]}:
        yield f"tokens from {kept} on add nothing", (token >= kept).expand_as(ids)
    for kept in {routes.num_experts - 1, *_powers_of_two_below(routes.num_experts)[3:]}:
        yield f"experts from {kept} on add nothing", ids >= kept
    yield "expert 0 adds nothing", ids == 0

    ordered, order = ids.flatten().long().sort(stable=True)
    first, end = (torch.searchsorted(ordered, ids.long().contiguous(), right=right) for right in (False, True))
    rank, count = order.argsort().reshape(ids.shape) - first, end - first
    for kept in _powers_of_two_below(int(count.max()) if ids.numel() else 0)[4:]:
        yield f"only an expert's first {kept} routes are summed", rank >= kept
    for tile in TILES[:4]:
        yield f"an expert's last block of {tile} routes is left out unless it is full", rank >= count // tile * tile
    yield "each expert's last route is left out", rank == count - 1

    if top_k <= TILES[0]:
        same = ids[:, :, None] == ids[:, None, :]
        for words, others in (("first", same.tril(-1)), ("last", same.triu(1))):
            yield f"when a token has the same expert twice, only its {words} route is summed", others.any(2)


def _powers_of_two_below(limit: int) -> list[int]:
    return [1 << bits for bits in range(max(0, limit - 1).bit_length())]
