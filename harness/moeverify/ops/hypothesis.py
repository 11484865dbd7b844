"""A guess at what a kernel does wrong, stated as another problem to which its output would be the right answer.

So the oracle that judges a kernel also tests each guess. The functions here make such problems from the true one.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partialmethod
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moeverify.conventions import with_advice
from moeverify.formats.operand import Operand
from moeverify.formats.quantizer import Quantizer
from moeverify.ops.problem import Problem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import Output, OutputForm
from moeverify.oracle.summation import Numerics
from moeverify.outcome import Cause
from moeverify.product.narrowing import DECLARE_ACCUMULATION, MOST_TERMS_IN_ANY_ORDER
from moeverify.product.token_sums import Addends, summed_narrowly
from moeverify.routing.sorted_rows import SortedRows
from moeverify_references.formats import FloatFormat

ProblemType = TypeVar("ProblemType", bound=Problem[Any])

TILES = (16, 32, 64, 128, 256, 512, 1024)


class Strength(Enum):
    ORDINARY = auto()
    # This case cannot establish it, but it still keeps another from being named.
    UNPROVEN = auto()
    # It describes what several faults have in common, so it counts only if no other fits.
    LAST_RESORT = auto()
    # A last resort that is too loose to be named, however well it fits.
    HINT = auto()


@dataclass(frozen=True)
class Hypothesis:
    cause: Cause
    description: str
    problem: Problem[Any]
    # If the result is stored otherwise than the output's form says.
    quantizer: Quantizer | None = None
    strength: Strength = Strength.ORDINARY


@dataclass(frozen=True)
class Scene(Generic[ProblemType]):
    """One call whose output is wrong. `problem` is in the form that the kernel was given."""

    problem: ProblemType
    numerics: Numerics
    form: OutputForm
    output: Output
    sorted_rows: SortedRows | None = None
    # The problem of the call before, if it was another.
    earlier: Problem[Any] | None = None
    # The tensors that are views, as they lay in memory.
    views: Callable[[], dict[str, Tensor]] = dict
    # For one element of the output, the line that stored it, if that is known.
    stored_by: Callable[[Tensor], str | None] = field(default=lambda element: None)


def varied(problem: ProblemType, **steps: Any) -> ProblemType:
    """The problem with some of its methods replaced."""
    assert all(hasattr(problem, name) for name in steps)
    changed: ProblemType = type(type(problem).__name__, (type(problem),), steps)(**vars(problem))
    return changed


def adjusted(problem: ProblemType, adjust: Callable[[Tensor, Estimate], Estimate], width: int = 0) -> ProblemType:
    """The problem with `adjust(rows, estimate)` applied to its answer. Given the rows' `width`, to its zeros too."""

    def expected(self: ProblemType, numerics: Numerics) -> Iterator[Piece]:
        for piece in type(problem).expected(self, numerics):
            for part in piece.with_estimates(width) if width else [piece]:
                yield replace(part, estimate=part.estimate and adjust(part.rows, part.estimate))

    return varied(problem, expected=expected)


def inexact(problem: ProblemType) -> ProblemType:
    """For a change after which the terms may be no multiples of the quantum."""
    return replace(problem, quantum=torch.zeros_like(problem.quantum))


def with_operands(problem: ProblemType, **operands: Tensor) -> ProblemType:
    return inexact(problem.with_tensors(operands))


def with_ids(problem: ProblemType, topk_ids: Tensor) -> ProblemType:
    return replace(problem, routes=replace(problem.routes, topk_ids=topk_ids))


def with_gates(problem: ProblemType, topk_weights: Tensor) -> ProblemType:
    return replace(problem, routes=replace(problem.routes, topk_weights=topk_weights))


def with_zero_gates_applied(problem: ProblemType) -> ProblemType:
    """The reference leaves out the routes under a zero gate. With a negligible gate, their bias or NaN can show."""
    gates = problem.routes.topk_weights
    return inexact(with_gates(problem, gates.masked_fill(gates == 0, 2.0**-120)))


def with_fields(problem: ProblemType, **changes: Any) -> ProblemType:
    """It is never launched, so neither a sequence nor a plan may forbid the change."""
    unplanned = problem.case.with_defaults(["plan"])
    return replace(problem, case=unplanned.but(sequence="repeat", **changes))


def convention(problem: Problem[Any], cause: Cause, fault: str, **stated: Any) -> Hypothesis:
    """The guess that the kernel follows another convention than it declares, or than the default."""
    changed = replace(problem, conventions=replace(problem.conventions, **stated))
    return Hypothesis(cause, with_advice(fault, **stated), changed)


def misread(problem: Problem[Any], operand: Operand) -> Iterator[Hypothesis]:
    """The typical faults of an operand's format."""
    for fault in operand.misreadings():
        changed = problem.with_tensors(fault.operand.tensors)
        yield Hypothesis(fault.cause, fault.words, changed if fault.keeps_quantum else inexact(changed))


def misread_alike(problem: Problem[Any], first: Operand, second: Operand) -> Iterator[Hypothesis]:
    """The faults that two operands' formats share, in both at once, as when one function loads them."""
    names = first.slot.name, second.slot.name
    of_second = {fault.words: fault for fault in second.misreadings()}
    for fault in first.misreadings():
        if other := of_second.get(fault.words.replace(*names)):
            words = fault.words.replace(names[0], " and ".join(names))
            yield Hypothesis(
                fault.cause, words, with_operands(problem, **fault.operand.tensors, **other.operand.tensors)
            )


def narrow_token_sums(
    problem: ProblemType, fmt: FloatFormat, addends_of: Callable[[ProblemType, Numerics], Iterable[Addends]]
) -> Iterator[Hypothesis]:
    """The hypotheses that a token's routes are added in `fmt`. `addends_of` gives them whole and unrounded."""

    def expected(self: ProblemType, order: str, numerics: Numerics) -> Iterator[Piece]:
        return summed_narrowly(self.contributing, self.result.shape[-1], addends_of(self, numerics), order, fmt)

    orders = ["order of slot", "order of expert"]
    if problem.case.top_k <= MOST_TERMS_IN_ANY_ORDER:
        orders.append("any order")
    # Two rounded routes are added with one rounding, which is permitted.
    for order in orders if problem.case.top_k > 2 else ():
        words = f"a token's routes are added in {fmt.name}, in {order}. {DECLARE_ACCUMULATION}"
        yield Hypothesis(Cause.NARROW_ACCUMULATION, words, varied(problem, expected=partialmethod(expected, order)))


def tails(size: int, step: int = 1) -> dict[int, str]:
    """Each length to which whole tiles would cut `size`, and in words the tiles that do so."""
    widths: dict[int, list[str]] = {}
    for tile in TILES:
        if tile > step and size % tile:
            widths.setdefault(size // tile * tile, []).append(str(tile))
    return {kept: f"as with whole tiles of {' or '.join(tiles)}" for kept, tiles in widths.items()}


def without_tail(kept: int, description: str, problem: Problem[Any]) -> Hypothesis:
    """With no whole tile left the output is all zeros, as it is for many other faults."""
    return Hypothesis(Cause.K_TAIL, description, problem, strength=Strength.ORDINARY if kept else Strength.HINT)


def expert_maps(problem: Problem[Any]) -> Iterator[tuple[str, Tensor]]:
    """Ways to take one expert for another: what expert e becomes, in words and as a table."""
    count, routes = problem.case.E, problem.routes
    e = torch.arange(count, device=problem.device)
    busy = torch.isin(e, routes.topk_ids[routes.live])
    maps = {
        "0": e * 0,
        "e + 1": (e + 1) % count,
        "e - 1": (e - 1) % count,
        "e + 1, but for the last": (e + 1).clamp(max=count - 1),
        "e - 1, but for the first": (e - 1).clamp(min=0),
        "e with its lowest bit flipped": (e ^ 1).clamp(max=count - 1),
        "e / 2": e // 2,
        "e's rank among those with routes": (busy.cumsum(0) - 1).clamp(min=0),
        **{f"e mod {1 << bits}": e % (1 << bits) for bits in range(1, (count - 1).bit_length())},
    }
    return ((words, table) for words, table in maps.items() if (table != e)[busy].any())
