"""Whether an output is a right answer to a hypothesis, and how much that says.

A hypothesis fits if the oracle would pass the output under it. That alone says little, since a loose one fits anything.
So a fit is weighed on the sample of the worst elements: each counts for how narrowly its error was foretold.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeverify.explain.error_map import ErrorMap, Sample, by_unit, rows_per_unit, unit_of_routes
from moeverify.formats.quantizer import overflowed
from moeverify.ops.hypothesis import Hypothesis, Scene
from moeverify.oracle.allowed import ElementCheck, compare
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece, only_rows
from moeverify.oracle.output import Output
from moeverify.oracle.statistics import Moments, moments

# Beyond this, a hypothesis is tested on some of the units, wrong ones and others.
_MOST_ELEMENTS = 1 << 20
_LEAST_UNITS = 4
# One element can be a coincidence, however closely it agrees.
_MOST_BITS_PER_ELEMENT = 4
_BITS_PER_SCALE = 2
# A scale that is no power of two is known to this factor at best, since its block may have been rounded to bf16.
_ONE_SCALE = 1 + 2.0**-6


class Fitter:
    def __init__(self, scene: Scene[Any], errors: ErrorMap, sample: Sample) -> None:
        self._scene, self._errors, self._sample = scene, errors, sample
        self._sampled_units = sample.row // rows_per_unit(scene.form)
        judged = by_unit(errors.judged_rows, scene.form)
        self._worst_unit = _mask(judged, self._sampled_units[:1])
        self._tested_units = self._worst_unit | self._affordable(judged)
        self._weights = self._independence()

    def evidence(self, hypothesis: Hypothesis) -> float | None:
        """None if it does not fit. Otherwise about how many bits of the errors it foretells."""
        # Nearly every hypothesis already fails on the worst unit, which is cheap.
        if self._foretold_widths(hypothesis, self._worst_unit, by_statistics=False) is None:
            return None
        # If every element was within its bound, only the statistics failed, and the hypothesis must satisfy them.
        widths = self._foretold_widths(hypothesis, self._tested_units, by_statistics=not self._errors.wrong)
        return None if widths is None else float(self._bits(widths)[widths.isfinite()].sum())

    def _foretold_widths(self, hypothesis: Hypothesis, units: Tensor, by_statistics: bool) -> Tensor | None:
        """None unless it fits these units. For each sampled element, the width of its interval, or Inf if none."""
        scene, sample = self._scene, self._sample
        widths, unjudged = torch.full_like(sample.value, torch.inf), units[self._sampled_units]
        summary = Moments()
        for piece, estimate in self._pieces(hypothesis, units):
            stored = scene.output.part(piece.rows, piece.columns)
            found = compare(estimate, stored, hypothesis.quantizer)
            if not _agrees(found, stored).all():
                return None
            if by_statistics:
                summary = summary.plus(moments(found).tolist())
            inside, at = self._sample_in(piece, width=found.low.shape[1])
            unjudged &= ~inside
            width = (found.high - found.low)[at].nan_to_num(0, 0, 0)
            if self._errors.wrong:
                width = width.masked_fill(~_rules_out(found, at, sample, inside), torch.inf)
            widths[inside] = width
        fails_statistics = by_statistics and max(summary.shares(hypothesis.problem.sampling(scene.numerics))) > 1
        # To leave a wrong element unjudged is not to explain it.
        return None if unjudged.any() or fails_statistics else widths

    def _pieces(self, hypothesis: Hypothesis, units: Tensor) -> Iterator[tuple[Piece, Estimate]]:
        """What the hypothesis expects of these units. The other routes are dropped, so that they cost nothing."""
        form, routes = self._scene.form, hypothesis.problem.routes
        narrowed = replace(hypothesis.problem, routes=routes.without(~units[unit_of_routes(routes, form)]))
        rows = units.repeat_interleave(rows_per_unit(form))
        for piece in only_rows(narrowed.expected_output(self._scene.numerics), rows):
            for part in piece.with_estimates(form.width):
                if len(part.rows) and part.estimate is not None:
                    yield part, part.estimate

    def _sample_in(self, piece: Piece, width: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Which of the sampled elements lie in a piece, and their rows and columns there."""
        position = piece.rows.new_full((self._scene.form.rows,), -1)
        position[piece.rows] = torch.arange(len(piece.rows), device=position.device)
        row, column = position[self._sample.row], self._sample.column - (piece.columns.start or 0)
        inside = (row >= 0) & (column >= 0) & (column < width)
        return inside, (row[inside], column[inside])

    def _bits(self, widths: Tensor) -> Tensor:
        """An element counts for the size of its error against the width of the interval that was foretold."""
        sample = self._sample
        ratio = (2 * (sample.actual - sample.value).abs() / (widths + 2 * sample.rounding)).nan_to_num(torch.inf)
        bits = (ratio + 1 if self._errors.wrong else ratio.clamp(min=1)).log2().clamp(max=_MOST_BITS_PER_ELEMENT)
        # A wrong scale spoils its whole block, but is one piece of evidence.
        return torch.where(sample.wrong_scale, (bits + _BITS_PER_SCALE) / self._scene.form.block, bits * self._weights)

    def _affordable(self, judged: Tensor) -> Tensor:
        """All the judged units, or an even spread of them and another of the wrong ones."""
        form, everything = self._scene.form, judged.nonzero().flatten()
        half = max(_LEAST_UNITS, _MOST_ELEMENTS // (rows_per_unit(form) * form.width)) // 2
        if len(everything) <= 2 * half:
            return judged
        spreads = [units[:: math.ceil(len(units) / half)] for units in (everything, self._sampled_units.unique())]
        return _mask(judged, torch.cat(spreads))

    def _independence(self) -> Tensor:
        """What each sampled element is worth. Equal ones, as constant data gives, are one piece of evidence."""
        sample = self._sample
        # NaN does not equal itself, so it becomes a value that no element has.
        pairs = torch.stack((sample.value, sample.actual), dim=1).nan_to_num(0.5**900)
        _, kind, copies = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        # Where NaN or Inf lies says something only if it is not everywhere.
        is_telling = self._errors.not_finite < self._errors.judged
        return torch.reciprocal(copies[kind].double()).masked_fill(~sample.actual.isfinite(), float(is_telling))


def _rules_out(found: ElementCheck, at: tuple[Tensor, Tensor], sample: Sample, inside: Tensor) -> Tensor:
    """Whether it excludes the right answer. A hypothesis that merely tolerates an error has not foretold it."""
    excludes = ~((found.low[at] <= sample.high[inside]) & (found.high[at] >= sample.low[inside]))
    if found.scale_codes is None:
        return excludes
    _, least, most = found.scale_codes
    is_one_scale = most[at] <= least[at] * _ONE_SCALE if most.is_floating_point() else most[at] == least[at]
    return torch.where(sample.wrong_scale[inside], is_one_scale, excludes)


def _agrees(found: ElementCheck, stored: Output) -> Tensor:
    """Unlike the reference, a hypothesis may overflow or foretell NaN."""
    estimate, actual = found.estimate, found.actual
    is_lost = ~(estimate.value + estimate.low + estimate.high).isfinite()
    if stored.scales is None:
        overflows = (actual == overflowed(found.low, stored.format)) | (actual == overflowed(found.high, stored.format))
        return found.right | overflows | (is_lost & ~actual.isfinite())
    # The rest of a block with NaN in it is the kernel's choice.
    quantizer = stored.quantizer
    is_spoilt = quantizer.per_element(quantizer.maxima(is_lost) & quantizer.maxima(actual.isnan()))
    # An end is NaN if it is a zero whose sign would make it so, and that sign is the kernel's choice too.
    may_be_nan = (found.low + found.high).isnan() & ~is_lost
    within = (actual >= found.low.nan_to_num()) & (actual <= found.high.nan_to_num())
    return found.right | is_spoilt | (may_be_nan & (within | ~actual.isfinite()))


def _mask(like: Tensor, units: Tensor) -> Tensor:
    return torch.zeros_like(like).index_fill_(0, units, True)
