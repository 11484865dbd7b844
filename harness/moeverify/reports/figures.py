"""Tables and charts as data, which each form of the report draws in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    explanation: str = ""
    # So many of the last columns are long. The page shows them when a row is opened, and Markdown leaves them out.
    details: int = 0

    @staticmethod
    def of(title: str, frame: DataFrame, explanation: str = "") -> Table:
        """Its floats get three digits."""
        cells = frame.astype(object).map(lambda cell: f"{cell:.3g}" if isinstance(cell, float) else str(cell))
        return Table(title, list(frame.columns), list(map(tuple, cells.mask(frame.isna(), "-").values)), explanation)

    @property
    def shown(self) -> int:
        return len(self.columns) - self.details


@dataclass(frozen=True)
class Series:
    name: str
    # A reference and a limit are drawn in grey, so that colour is left to the kernels.
    style: Literal["dots", "line", "reference dots", "reference line", "limit", "ring"]
    # x, y, and what a pointer on it is told.
    points: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    x: str
    y: str
    series: list[Series]
    # Both axes are logarithmic, unless x counts these.
    categories: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Figure:
    title: str
    # The reader chooses one.
    views: dict[str, Chart]
    # What all the views have in common.
    caption: str = ""
