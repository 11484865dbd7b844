"""A heat map as the rectangles of a picture."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from moeverify.results.explanation import HeatMap

# Yellow to dark red, which also falls steadily in lightness, for those who cannot tell the hues.
_ERROR_COLOURS = ("#fee391", "#fec44f", "#fe9929", "#ec7014", "#d94801", "#b10026", "#800026")
_COLOURS = {
    ".": "#8fb8d8",
    **{str(digit): _ERROR_COLOURS[min(digit, len(_ERROR_COLOURS) - 1)] for digit in range(10)},
    "n": "#4a1486",
}
LEGEND = (
    (_COLOURS["."], "right"),
    *((_COLOURS[str(digit)], f"{4**digit}") for digit in range(len(_ERROR_COLOURS) - 1)),
    (_ERROR_COLOURS[-1], "more times the bound"),
    (_COLOURS["n"], "NaN or Inf"),
)


@dataclass(frozen=True)
class Stripe:
    x: int
    y: int
    width: int
    colour: str
    label: str


def stripes(heat: HeatMap) -> Iterator[Stripe]:
    for y, row in enumerate(heat.cells):
        x = 0
        for glyph, run in groupby(row):
            width = len(list(run))
            if glyph in _COLOURS:
                rows, columns = _span(y, 1, len(heat.cells), heat.rows), _span(x, width, len(row), heat.columns)
                yield Stripe(x, y, width, _COLOURS[glyph], f"row {rows}; {heat.column_axis} {columns}")
            x += width


def _span(first: int, count: int, cells: int, size: int) -> str:
    start, end = (-(-cell * size // cells) for cell in (first, first + count))
    return str(start) if end - start == 1 else f"{start}-{end - 1}"
