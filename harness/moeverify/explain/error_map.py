"""One pass over a wrong output, which keeps all that an explanation needs of it.

A unit is the part of an output that one route can reach: an expert's matrix, a token's row, or its own row.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from moeverify.memory import Poison, as_bits
from moeverify.oracle.allowed import ElementCheck, allowed_in_words, compare
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import Output, OutputForm
from moeverify.records.result import Element, HeatMap
from moeverify.routing.routes import Routes

_SAMPLE = 2048
_MOST_HEAT_CELLS = (32, 64)
# Heat levels, of which a cell shows the highest.
_GLYPHS = " .0123456789n"
_RIGHT, _LEAST_ERROR, _NOT_FINITE = 1, 2, 12


@dataclass(frozen=True)
class Sample:
    """The worst elements, worst first. `least` to `most` is what a kernel may hold before the final rounding."""

    badness: Tensor
    row: Tensor
    column: Tensor
    actual: Tensor
    value: Tensor
    least: Tensor
    most: Tensor
    low: Tensor
    high: Tensor
    rounding: Tensor
    wrong_scale: Tensor

    def merged(self, other: "Sample | None") -> "Sample":
        if other is None:
            return self
        columns = [torch.cat((getattr(other, item.name), getattr(self, item.name))) for item in fields(self)]
        order = columns[0].argsort(descending=True, stable=True)[:_SAMPLE]
        return Sample(*(column[order] for column in columns))


class ErrorMap:
    """If no element is beyond its bound, the sample has those that are furthest from the reference."""

    def __init__(self, output: Output, form: OutputForm, pieces: Iterable[Piece]) -> None:
        self.output, self.form = output, form
        self.judged_rows, self.judged_columns, self.wrong_rows, self.wrong_columns = (
            torch.zeros(size, dtype=torch.bool, device=form.device) for size in (form.rows, form.width) * 2
        )
        self.judged = self.wrong = self.not_finite = self.zeros = self.junk = 0
        self._products = [0.0, 0.0]
        shape = (min(form.rows, _MOST_HEAT_CELLS[0]), min(form.width, _MOST_HEAT_CELLS[1]))
        self._heat = torch.zeros(shape, dtype=torch.long, device=form.device)
        self._samples: dict[bool, Sample] = {}
        for piece in pieces:
            self._add(piece)

    @property
    def sample(self) -> Sample | None:
        return self._samples.get(self.wrong > 0)

    @property
    def gain(self) -> float:
        """The factor on the reference that comes closest to the output."""
        return self._products[0] / self._products[1] if self._products[1] else 1.0

    def worst(self, count: int) -> list[Element]:
        if (sample := self.sample) is None:
            return []
        figures = (sample.row, sample.column, sample.value, sample.actual, sample.low, sample.high, sample.badness)
        return [
            Element(
                self.form.place(row, column),
                f"{value:.9g}",
                f"{actual:.9g}",
                allowed_in_words(low, high) + (", under another scale" if scale else ""),
                f"{share:.3g}",
            )
            for row, column, value, actual, low, high, share, scale in zip(
                *(figure[:count].tolist() for figure in (*figures, sample.wrong_scale)), strict=True
            )
        ]

    def heat_map(self) -> HeatMap:
        *outer, inner = self.form.axes
        cells = ["".join(_GLYPHS[level] for level in row) for row in self._heat.tolist()]
        return HeatMap(", then ".join(outer), self.form.rows, inner, self.form.width, cells)

    def _add(self, piece: Piece) -> None:
        columns = torch.arange(self.form.width, device=self.form.device)[piece.columns]
        self.judged_rows[piece.rows] = self.judged_columns[columns] = True
        self.judged += len(piece.rows) * len(columns)
        bands = (piece.rows * len(self._heat) // self.form.rows).unique()[:, None]
        stripes = (columns * self._heat.shape[1] // self.form.width).unique()
        self._heat[bands, stripes] = self._heat[bands, stripes].clamp(min=_RIGHT)
        if piece.estimate is None and not self.output.part(piece.rows, piece.columns).values.any():
            return
        for part in piece.with_estimates(self.form.width):
            assert part.estimate is not None
            stored = self.output.part(part.rows, part.columns)
            self._compared(part.rows, columns, stored, compare(part.estimate, stored))

    def _compared(self, rows: Tensor, columns: Tensor, stored: Output, found: ElementCheck) -> None:
        wrong, finite, value = ~found.right, found.actual.isfinite(), found.estimate.value.nan_to_num()
        share = torch.where(finite & ~found.estimate.value.isnan(), found.bound_share, math.inf)
        self._products[0] += float((found.actual.nan_to_num(0, 0, 0) * value).sum())
        self._products[1] += float(value.square().sum())
        if not wrong.any():
            if not self.wrong:
                self._keep(False, torch.where(found.error.abs() > found.rounding, share, -1), rows, columns, found)
            return
        self.wrong_rows[rows] |= wrong.any(1)
        self.wrong_columns[columns] |= wrong.any(0)
        self.wrong += int(wrong.sum())
        self.not_finite += int((wrong & ~finite).sum())
        self.zeros += int((wrong & (found.actual == 0)).sum())
        self.junk += int((wrong & _holds_junk(stored, found)).sum())
        digits = (share.clamp(1, 4.0**9).log2() / 2).round().long() + _LEAST_ERROR
        levels = torch.where(finite, digits, _NOT_FINITE) * wrong
        height, width = self._heat.shape
        cells = (rows * height // self.form.rows)[:, None] * width + columns * width // self.form.width
        self._heat.view(-1).scatter_reduce_(0, cells[wrong], levels[wrong], "amax")
        self._keep(True, torch.where(wrong, share, -1), rows, columns, found)

    def _keep(self, are_wrong: bool, badness: Tensor, rows: Tensor, columns: Tensor, found: ElementCheck) -> None:
        # Ties go to the first, on any device.
        candidates = (badness.flatten() >= 0).nonzero().flatten()
        best = candidates[badness.flatten()[candidates].argsort(descending=True, stable=True)[:_SAMPLE]]
        if not len(best):
            return
        row, column, estimate = best // len(columns), best % len(columns), found.estimate
        wrong_scale = torch.zeros_like(badness, dtype=torch.bool)
        if found.scale_codes is not None:
            code, least, most = found.scale_codes
            wrong_scale = (code < least) | (code > most)
        figures = (found.actual, estimate.value, estimate.low, estimate.high, found.low, found.high, found.rounding)
        sample = Sample(
            badness[row, column],
            rows[row],
            columns[column],
            *(figure[row, column] for figure in (*figures, wrong_scale)),
        )
        self._samples[are_wrong] = sample.merged(self._samples.get(are_wrong))


def rows_per_unit(form: OutputForm) -> int:
    return form.rows // form.axes["expert"] if "expert" in form.axes else 1


def unit_of_routes(routes: Routes, form: OutputForm) -> Tensor:
    """Of the shape of topk_ids. What it holds for a dropped route has no meaning."""
    ids = routes.topk_ids
    if "expert" in form.axes:
        return ids.long().clamp(0, routes.num_experts - 1)
    flat = torch.arange(ids.numel(), device=ids.device).reshape(ids.shape)
    return flat if "slot" in form.axes else flat // ids.shape[1]


def by_unit(rows: Tensor, form: OutputForm) -> Tensor:
    """From a mask of rows, the mask of the units that have any."""
    return rows.reshape(-1, rows_per_unit(form)).any(1)


def junk_value(dtype: torch.dtype) -> float:
    return float(torch.full((dtype.itemsize,), Poison.JUNK.byte(dtype), dtype=torch.uint8).view(dtype))


def _holds_junk(stored: Output, found: ElementCheck) -> Tensor:
    """The bytes of the finite poison, or an fp32 buffer of them after its conversion."""
    values = stored.values
    holds = as_bits(values) == Poison.JUNK.bits(values.dtype)
    if found.scale_codes is not None:
        return holds | (found.scale_codes[0] == Poison.JUNK.byte(torch.uint8))
    return holds | (values == values.new_full((), junk_value(torch.float32)))
