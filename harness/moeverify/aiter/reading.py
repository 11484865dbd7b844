"""A CSV table as people save it, read into rows of text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from moeverify.aiter.columns import COLUMNS, SIZES, misspelling
from moeverify.errors import UsageError, meant_by, squashed
from moeverify.project.files import as_usage_errors, text_of
from moeverify_kernels.table_files import DELIMITERS, lines_of, records

MOST_ROWS = 50_000

_MOST_TITLE_LINES = 50
_SPELLINGS = {squashed(name): name for name in COLUMNS}
# A line with this many delimiters inside a quoted cell is a row that the quotation has swallowed.
_ROW_LIKE = 4


@dataclass(frozen=True)
class Header:
    width: int
    # The place of each known column, from left to right.
    places: Mapping[str, int]


@dataclass(frozen=True)
class TextRow:
    line: int
    header: Header
    # There may be fewer than the header has columns.
    cells: list[str]


def read_text_rows(path: Path) -> list[TextRow]:
    """A header is a line that names all the sizes. In joined tables, each holds until the next."""
    lines = lines_of(text_of(path))
    start, delimiter = _find_header(path, lines)
    header = Header(0, {})
    rows = []
    for line, cells in _records(path, lines, start, delimiter):
        names = _as_names(cells)
        if set(SIZES).issubset(names):
            header = _header(f"{path}, line {line}", names)
        elif any(cells[header.width :]):
            raise UsageError(f"{path}, line {line}: {len(cells)} cells for {header.width} columns")
        elif any(cells):
            rows.append(TextRow(line, header, cells[: header.width]))
        if len(rows) > MOST_ROWS:
            raise UsageError(f"{path} has more rows than the limit of {MOST_ROWS:,} for a table")
    if not rows:
        raise UsageError(f"{path} has a header but no rows, so there is nothing to check")
    return rows


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """(the number of lines above the first header, the delimiter)."""
    likeliest: list[str] = []
    stray_rows: list[int] = []
    for above, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in DELIMITERS:
            names = _as_names(next((cells for _, cells in _records(path, [line], 0, delimiter, False)), []))
            if not _missing_sizes(names):
                if stray_rows:  # They would be lost as a title.
                    raise UsageError(f"{path}, line {stray_rows[0]}: a row above the first header, line {above + 1}")
                return above, delimiter
            if sum(map(str.isdecimal, names)) >= len(SIZES):
                stray_rows.append(above + 1)
            likeliest = min(likeliest, names, key=lambda names: len(_missing_sizes(names)))
    missing = _missing_sizes(likeliest)
    guesses = ((name, meant_by(name, missing, 2)) for name in likeliest if name not in COLUMNS)
    guess = next((f". Did you mean {meant!r} by {name!r}?" for name, meant in guesses if meant), "")
    columns = "columns" if len(missing) > 1 else "column"
    raise UsageError(f"{path} has no header line with the {columns} {', '.join(missing)}{guess}")


def _as_names(cells: list[str]) -> list[str]:
    """Known columns get aiter's spelling."""
    return [_SPELLINGS.get(squashed(cell), cell) for cell in cells]


def _missing_sizes(names: list[str]) -> list[str]:
    return [name for name in SIZES if name not in names]


def _header(place: str, names: list[str]) -> Header:
    if twice := [name for name, count in Counter(names).items() if name in COLUMNS and count > 1]:
        raise UsageError(f"{place}: the column {twice[0]} appears twice")
    if found := misspelling(tuple(names)):
        given, meant = found
        advice = "If it is a column of your own, give it a name that is less alike"
        raise UsageError(f"{place}: unknown column {given!r}. Did you mean {meant!r}? {advice}")
    return Header(len(names), {name: index for index, name in enumerate(names) if name in COLUMNS})


def _records(
    path: Path, lines: list[str], start: int, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    with as_usage_errors():
        for line, cells in records(path, lines, start, delimiter):
            if strict and any(part.count(delimiter) >= _ROW_LIKE for cell in cells for part in cell.split("\n")[1:]):
                raise UsageError(f"{path}, line {line}: a quotation mark on an earlier line is never closed")
            yield line, [" ".join(cell.split()) for cell in cells]
