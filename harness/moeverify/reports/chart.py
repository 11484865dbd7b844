"""A chart as data, which the page draws."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Series:
    name: str
    # A reference and a limit are drawn in grey, so that colour is left to the kernels.
    style: Literal["dots", "line", "reference dots", "reference line", "limit"]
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
