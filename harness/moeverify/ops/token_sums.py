"""An output with a row for each token, which is the sum of what the token's routes add."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.operands.routes import Routes
from moeverify.ops.hypothesis import Hypothesis, ProblemType, varied
from moeverify.ops.narrowing import DECLARE_ACCUMULATION, MOST_TERMS_IN_ANY_ORDER, between, in_any_order, in_order
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import PIECE_ELEMENTS, Piece, rows_per_piece, zero_pieces
from moeverify.verdict.summation import Numerics
from moeverify_references.formats import FloatFormat
from moeverify_references.route_out import GROUP

# Every expert is visited again for each band of output columns, so bands are much larger than pieces.
_BAND_ELEMENTS = 8 * PIECE_ELEMENTS


@dataclass(frozen=True)
class Addends:
    """What some routes, by their flat ids, add to their tokens. `figures` are summed along with that."""

    routes: Tensor
    estimate: Estimate
    figures: Sequence[Tensor] = ()


def summed_by_token(
    routes: Routes,
    width: int,
    addends_in: Callable[[slice], Iterable[Addends]],
    finished: Callable[[Estimate, Sequence[Tensor], slice], Estimate],
) -> Iterator[Piece]:
    """`addends_in` gives some columns of every live route. `finished` allows for the errors of adding them up.

    It gets the sum without those errors, the sums of the figures, and the columns.
    """
    served, top_k = routes.live.any(1), routes.topk_ids.shape[1]
    tokens, row_of_token = served.nonzero().flatten(), served.cumsum(0) - 1
    yield from zero_pieces((~served).nonzero().flatten(), width)
    # A band holds whole groups, for routes that share scales.
    band = max(1, _BAND_ELEMENTS // max(1, len(tokens)) // GROUP) * GROUP
    for first in range(0, width if len(tokens) else 0, band):
        columns, totals = slice(first, min(first + band, width)), None
        for addends in addends_in(columns):
            y = addends.estimate
            stacked = torch.stack((y.value, y.low, y.high, y.drift, y.noise**2, *addends.figures))
            if totals is None:
                totals = stacked.new_zeros((len(stacked), len(tokens), stacked.shape[2]))
            totals.index_add_(1, row_of_token[addends.routes // top_k], stacked)
        assert totals is not None
        step = rows_per_piece(totals.shape[2])
        for some_tokens, some_totals in zip(tokens.split(step), totals.split(step, dim=1), strict=True):
            value, low, high, drift, variance, *figures = some_totals
            total = Estimate(value, low, high, drift, variance.sqrt())
            yield Piece(some_tokens, finished(total, figures, columns), columns)


def narrow_token_sums(
    problem: ProblemType,
    width: int,
    fmt: FloatFormat,
    addends_of: Callable[[ProblemType, Numerics], Iterable[Addends]],
) -> Iterator[Hypothesis]:
    """The hypotheses that a token's routes are added in `fmt`. `addends_of` gives them whole and unrounded."""
    top_k = problem.case.top_k

    def added_in(order: str) -> Callable[[ProblemType, Numerics], Iterator[Piece]]:
        return lambda self, numerics: _added_narrowly(self.contributing, width, addends_of(self, numerics), order, fmt)

    # Two rounded routes are added with one rounding, which is permitted.
    if top_k > 2:
        for order in ("order of slot", "order of expert", *["any order"] * (top_k <= MOST_TERMS_IN_ANY_ORDER)):
            words = f"a token's routes are added in {fmt.name}, in {order}. {DECLARE_ACCUMULATION}"
            yield Hypothesis(Cause.NARROW_ACCUMULATION, words, varied(problem, expected=added_in(order)))


def _added_narrowly(
    routes: Routes, width: int, batches: Iterable[Addends], order: str, fmt: FloatFormat
) -> Iterator[Piece]:
    ids, served = routes.topk_ids, routes.live.any(1)
    tokens, top_k = served.nonzero().flatten(), ids.shape[1]
    yield from zero_pieces((~served).nonzero().flatten(), width)
    place = ids.argsort(dim=1, stable=True).argsort(dim=1).flatten() if order == "order of expert" else None
    ends = ids.new_zeros((2, top_k, len(tokens), width), dtype=torch.float64)
    for addends in batches:
        slots = addends.routes % top_k if place is None else place[addends.routes]
        rows = torch.searchsorted(tokens, addends.routes // top_k)
        ends[:, slots, rows] = torch.stack((addends.estimate.low, addends.estimate.high))
    if len(tokens):
        terms = [between(*ends[:, slot]) for slot in range(top_k)]
        yield Piece(tokens, (in_any_order if order == "any order" else in_order)(terms, fmt))
