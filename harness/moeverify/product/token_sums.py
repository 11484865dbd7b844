"""An output with a row for each token, which is the sum of what the token's routes add."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.architectures import Accumulator
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import PIECE_ELEMENTS, Piece, rows_per_piece, zero_pieces
from moeverify.oracle.summation import Sums, summed_in_fp32, with_narrow_roundings
from moeverify.product.narrowing import between, in_any_order, in_order
from moeverify.routing.routes import Routes
from moeverify_references.formats import FloatFormat
from moeverify_references.route_out import GROUP

# Every expert is visited again for each band of output columns, so bands are much larger than pieces.
_BAND_ELEMENTS = 8 * PIECE_ELEMENTS


@dataclass(frozen=True)
class Addends:
    """What some routes, by their flat ids, add to their tokens.

    A kernel may keep one accumulator for all of a token's routes. So the `magnitude` and `energy` are not the routes'
    own, but those of the terms that it would take.
    """

    routes: Tensor
    estimate: Estimate
    magnitude: Tensor
    energy: Tensor


@dataclass(frozen=True)
class Adding:
    """How a kernel may add up a token's routes: so many `additions` in fp32, and `roundings` of the sum to `fmt`."""

    accumulator: Accumulator
    additions: int
    roundings: int
    fmt: FloatFormat
    # For each column, a power of two that divides every term, or 0.
    quantum: Tensor
    # Whether the routes are sums themselves, and so terms besides those that their `energy` counts.
    routes_are_sums: bool = True

    def widened(self, total: Estimate, sizes: Tensor, magnitude: Tensor, energy: Tensor, columns: slice) -> Estimate:
        """`total` has only the routes' own errors, and `sizes` is the sum of the routes' magnitudes."""
        count = total.value.new_full((1, 1), self.additions)
        energy = energy + sizes**2 if self.routes_are_sums else energy
        terms = Sums(total.value, magnitude, energy, count, self.quantum[columns])
        in_fp32 = summed_in_fp32(terms, self.accumulator, terms_are_adjacent=True)
        total = total.widened(in_fp32.radius, in_fp32.drift, in_fp32.noise)
        return with_narrow_roundings(total, replace(terms, magnitude=sizes), self.roundings, self.fmt)


def summed_by_token(
    routes: Routes, width: int, addends_in: Callable[[slice], Iterable[Addends]], adding: Adding | None
) -> Iterator[Piece]:
    """`addends_in` gives some columns of every live route. With no `adding`, a token has only one route."""
    served = routes.live.any(1)
    tokens, row_of_token = served.nonzero().flatten(), served.cumsum(0) - 1
    yield from zero_pieces((~served).nonzero().flatten(), width)
    # A band holds whole groups, for routes that share scales.
    band = max(1, _BAND_ELEMENTS // max(1, len(tokens)) // GROUP) * GROUP
    for first in range(0, width if len(tokens) else 0, band):
        columns, totals = slice(first, min(first + band, width)), None
        for addends in addends_in(columns):
            y = addends.estimate
            figures = (y.value, y.low, y.high, y.drift, y.noise**2, y.largest, addends.magnitude, addends.energy)
            if totals is None:
                totals = y.value.new_zeros((len(figures), len(tokens), y.value.shape[1]))
            totals.index_add_(1, row_of_token[addends.routes // routes.top_k], torch.stack(figures))
        assert totals is not None
        step = rows_per_piece(totals.shape[2])
        for some_tokens, some_totals in zip(tokens.split(step), totals.split(step, dim=1), strict=True):
            value, low, high, drift, variance, sizes, magnitude, energy = some_totals
            total = Estimate(value, low, high, drift, variance.sqrt())
            if adding:
                total = adding.widened(total, sizes, magnitude, energy, columns)
            yield Piece(some_tokens, total, columns)


def summed_narrowly(
    routes: Routes, width: int, batches: Iterable[Addends], order: str, fmt: FloatFormat
) -> Iterator[Piece]:
    """The fault of adding whole, unrounded routes in `fmt`: in "order of slot", "order of expert" or "any order"."""
    ids, served = routes.topk_ids, routes.live.any(1)
    tokens, top_k = served.nonzero().flatten(), routes.top_k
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
