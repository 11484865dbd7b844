"""A CSV table as people save it, read into rows of text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from moeverify.errors import UsageError
from moeverify.tables.text import text_of

MOST_ROWS = 50_000

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
# A line with this many delimiters inside a quoted cell is a row that the quotation has swallowed.
_ROW_LIKE = 4
# A row that begins with a spreadsheet's error value is no comment.
_COMMENT = re.compile(r"\s*(```|#(?!N/A|(DIV/0|REF|VALUE|NUM|NULL)!|NAME\?))")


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


def read_text_rows(path: Path, known: Collection[str], required: Collection[str]) -> list[TextRow]:
    """A header is a line that names the required columns. In joined tables, each holds until the next."""
    spellings = {_squashed(name): name for name in known}
    lines = io.StringIO(text_of(path), newline=None).readlines()
    start, delimiter = _find_header(path, lines, required)
    marks = {_squashed(name) for name in required}
    header = Header(0, {})
    rows = []
    for line, cells in _records(path, lines, start, delimiter):
        names = [_squashed(cell) for cell in cells]
        if marks.issubset(names):
            header = _header(path, line, [spellings.get(name) for name in names])
        elif any(cells[header.width :]):
            raise UsageError(f"{path}, line {line}: {len(cells)} cells for {header.width} columns")
        elif any(cells):
            rows.append(TextRow(line, header, cells[: header.width]))
        if len(rows) > MOST_ROWS:
            raise UsageError(f"{path} has more rows than the limit of {MOST_ROWS:,} for a table")
    return rows


def _find_header(path: Path, lines: list[str], required: Collection[str]) -> tuple[int, str]:
    """(the number of lines above the first header, the delimiter)."""
    fewest_missing = list(required)
    for above, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = next((cells for _, cells in _records(path, [line], 0, delimiter, False)), [])
            names = set(map(_squashed, cells))
            missing = [name for name in required if _squashed(name) not in names]
            if not missing:
                return above, delimiter
            fewest_missing = min(fewest_missing, missing, key=len)
    raise UsageError(
        f"{path} has no header line with the column{'s' * (len(fewest_missing) > 1)} {', '.join(fewest_missing)}"
    )


def _header(path: Path, line: int, names: list[str | None]) -> Header:
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UsageError(f"{path}, line {line}: the column {twice[0]} appears twice")
    return Header(len(names), {name: place for place, name in enumerate(names) if name})


def _records(
    path: Path, lines: list[str], start: int, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    uncommented = ("\n" if _COMMENT.match(line) else line for line in lines[start:])
    reader = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if strict and any(line.count(delimiter) >= _ROW_LIKE for cell in cells for line in cell.split("\n")[1:]):
                raise csv.Error("a quotation mark on an earlier line is never closed")
            yield start + reader.line_num, [" ".join(cell.split()) for cell in cells]
    except csv.Error as error:
        raise UsageError(f"{path}, line {start + reader.line_num}: {error}") from None


def _squashed(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")
