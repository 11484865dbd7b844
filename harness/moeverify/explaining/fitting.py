"""Whether an output is a right answer to a hypothesis, and how much that says."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeverify.explaining.units import by_unit, rows_per_unit, unit_of_routes
from moeverify.explaining.wrongness import Sample, Wrongness
from moeverify.ops.hypothesis import Hypothesis, Scene, with_ids
from moeverify.ops.narrowing import overflowed
from moeverify.verdict.allowed import Comparison, compare
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import Piece
from moeverify.verdict.output import Output
from moeverify.verdict.statistics import Moments, moments

# Beyond this, a hypothesis is tested on some of the units, wrong ones and others.
_MOST_ELEMENTS = 1 << 20
_LEAST_UNITS = 4
# One element can be a coincidence, however closely it agrees.
_MOST_BITS_PER_ELEMENT = 4
_BITS_PER_SCALE = 2


class Fitter:
    def __init__(self, scene: Scene[Any], wrongness: Wrongness, sample: Sample) -> None:
        self._scene, self._wrongness, self._sample = scene, wrongness, sample
        form = scene.form
        judged = by_unit(wrongness.judged_rows, form)
        sampled = sample.row // rows_per_unit(form)
        self._screen = _mask(judged, sampled[:1])
        half = max(_LEAST_UNITS, _MOST_ELEMENTS // (rows_per_unit(form) * form.width)) // 2
        everything, wrong = judged.nonzero().flatten(), sampled.unique()
        chosen = torch.cat([units[:: -(-len(units) // half)] for units in (everything, wrong)])
        self._tested = self._screen | (judged if len(everything) <= 2 * half else _mask(judged, chosen))
        # Equal elements, as constant data gives, are one piece of evidence.
        pairs = torch.stack((sample.value, sample.actual), dim=1).nan_to_num(0.5**900)
        _, kind, copies = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        self._weights = 1 / copies[kind].double()
        self._weights[~sample.actual.isfinite()] = float(wrongness.not_finite < wrongness.judged)

    def evidence(self, hypothesis: Hypothesis) -> float | None:
        """None if it does not fit. Otherwise about how many bits of the errors it foretells."""
        if self._evidence(hypothesis, self._screen, statistical=False) is None:
            return None
        return self._evidence(hypothesis, self._tested, statistical=not self._wrongness.wrong)

    def _evidence(self, hypothesis: Hypothesis, units: Tensor, statistical: bool) -> float | None:
        sample, form = self._sample, self._scene.form
        # A sampled element that stays NaN here was left unjudged, which is no fit.
        widths = torch.where(units[sample.row // rows_per_unit(form)], torch.nan, torch.inf).double()
        foretold = torch.ones_like(widths, dtype=torch.bool)
        sums = torch.zeros(4, dtype=torch.float64, device=form.device)
        for piece, estimate in self._pieces(hypothesis, units):
            stored = self._scene.output.part(piece.rows, piece.columns)
            found = compare(estimate, stored, hypothesis.storing)
            if not _agrees(found, stored).all():
                return None
            if statistical:
                sums += moments(found)
            position = piece.rows.new_full((form.rows,), -1)
            position[piece.rows] = torch.arange(len(piece.rows), device=form.device)
            row, column = position[sample.row], sample.column - (piece.columns.start or 0)
            inside = (row >= 0) & (column >= 0) & (column < found.low.shape[1])
            at = (row[inside], column[inside])
            widths[inside] = (found.high - found.low)[at].nan_to_num(0, 0, 0)
            if self._wrongness.wrong:
                foretold[inside] = _rules_out(found, at, sample, inside)
        correlated, summary = hypothesis.problem.correlated_elements(self._scene.numerics), Moments(*sums.tolist())
        if widths.isnan().any() or max(summary.rms_share(correlated), summary.bias_share(correlated)) > 1:
            return None
        return float(self._bits(widths)[foretold & widths.isfinite()].sum())

    def _pieces(self, hypothesis: Hypothesis, units: Tensor) -> Iterator[tuple[Piece, Estimate]]:
        form, routes = self._scene.form, hypothesis.problem.routes
        narrowed = with_ids(hypothesis.problem, routes.topk_ids.masked_fill(~units[unit_of_routes(routes, form)], -1))
        for piece in narrowed.expected(self._scene.numerics):
            if not (kept := units[piece.rows // rows_per_unit(form)]).all():
                piece = replace(piece, rows=piece.rows[kept], estimate=piece.estimate and piece.estimate.rows(kept))
            for part in piece.with_estimates(form.width):
                if len(part.rows) and part.estimate is not None:
                    yield part, part.estimate

    def _bits(self, widths: Tensor) -> Tensor:
        """An element counts for the size of its error against the width of the interval that was foretold."""
        sample = self._sample
        ratio = (2 * (sample.actual - sample.value).abs() / (widths + 2 * sample.rounding)).nan_to_num(torch.inf)
        bits = (ratio + 1 if self._wrongness.wrong else ratio.clamp(min=1)).log2().clamp(max=_MOST_BITS_PER_ELEMENT)
        return torch.where(sample.wrong_scale, (bits + _BITS_PER_SCALE) / self._scene.form.block, bits * self._weights)


def _rules_out(found: Comparison, at: tuple[Tensor, Tensor], sample: Sample, inside: Tensor) -> Tensor:
    """Whether it excludes the right answer. A hypothesis that merely tolerates an error has not foretold it."""
    excludes = ~((found.low[at] <= sample.high[inside]) & (found.high[at] >= sample.low[inside]))
    if found.scale_codes is None:
        return excludes
    _, least, most = found.scale_codes
    return torch.where(sample.wrong_scale[inside], least[at] == most[at], excludes)


def _agrees(found: Comparison, stored: Output) -> Tensor:
    """Unlike the reference, a hypothesis may overflow or foretell NaN."""
    estimate, finite = found.estimate, found.actual.isfinite()
    lost = ~(estimate.value + estimate.low + estimate.high).isfinite()
    if stored.scales is not None:
        # The rest of a block with NaN in it is the kernel's choice, and so is the sign of a zero.
        spoilt = _in_whole_blocks(lost, stored.block) & _in_whole_blocks(found.actual.isnan(), stored.block)
        within = (found.actual >= found.low.nan_to_num()) & (found.actual <= found.high.nan_to_num())
        return found.right | spoilt | ((found.low + found.high).isnan() & ~lost & (within | ~finite))
    ends = (overflowed(end, stored.format) for end in (found.low, found.high))
    return found.right | (lost & ~finite) | (found.actual == next(ends)) | (found.actual == next(ends))


def _in_whole_blocks(mask: Tensor, block: int) -> Tensor:
    return torch.unflatten(mask, -1, (-1, block)).any(-1).repeat_interleave(block, -1)


def _mask(like: Tensor, units: Tensor) -> Tensor:
    return torch.zeros_like(like).index_fill_(0, units, True)
