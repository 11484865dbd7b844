"""A CSV table as people save it, read into rows of text."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from moeverify.errors import UsageError

MOST_BYTES = 1 << 24

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
# A line with this many delimiters inside a quoted cell is a row that the quotation has swallowed.
_ROW_LIKE = 4


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise self.error(f"{column} is empty")
        return self.cells[column]

    def integer(self, column: str) -> int:
        """16, 16.0 and 16,0 are the same. 7.168 and 7,168 are refused, as they may be thousands or not."""
        text = re.sub(r"(?<=[0-9])[ _'\u2019](?=[0-9]{3}\b)", "", self.text(column))
        if text.lower() in ("true", "false"):
            return int(text.lower() == "true")
        if re.fullmatch(r"[1-9][0-9]{0,2}([.,][0-9]{3})+([.,]0{1,2})?", text):
            raise self.error(f"{column} is {text!r}, which is ambiguous; write it without a thousands separator")
        if not (whole := re.fullmatch(r"\+?([0-9]{1,12})([.,]0*)?", text)):
            raise self.error(f"{column} must be a whole number, not {text!r}")
        return int(whole[1])


def read_rows(path: Path, required: Collection[str]) -> list[Row]:
    """The header is the first line that names the required columns. Names come back in lower case."""
    lines = io.StringIO(_text_of(path), newline=None).readlines()
    start, delimiter, header = _find_header(path, lines, required)
    rows = []
    for line, cells in _records(path, lines, start, delimiter):
        if any(cells[len(header) :]):
            raise UsageError(f"{path}, line {line}: {len(cells)} cells for {len(header)} columns")
        if any(cells) and _column_names(cells) != header:
            rows.append(Row(path, line, dict(zip_longest(header, cells[: len(header)], fillvalue=""))))
    return rows


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB for a table")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook or an archive; save the table as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8-sig")
    # Only titles and comments can hold anything but ASCII, so a legacy code page does no harm.
    return data.decode(encoding, errors="replace").replace("\ufeff", "").replace("\x1a", "")


def _find_header(path: Path, lines: list[str], required: Collection[str]) -> tuple[int, str, list[str]]:
    """(the number of lines up to and including the header, the delimiter, the column names)."""
    fewest_missing = list(required)
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1):
        for delimiter in _DELIMITERS:
            names = _column_names(next((cells for _, cells in _records(path, [line], 0, delimiter, False)), []))
            missing = [name for name in required if name not in names]
            if not missing:
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise UsageError(f"{path}, line {number}: the column {twice[0]} appears twice")
                return number, delimiter, names
            fewest_missing = min(fewest_missing, missing, key=len)
    raise UsageError(
        f"{path} has no header line with the column{'s' * (len(fewest_missing) > 1)} {', '.join(fewest_missing)}"
    )


def _records(
    path: Path, lines: list[str], start: int, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    uncommented = ("\n" if line.lstrip().startswith("#") else line for line in lines[start:])
    reader = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if strict and any(line.count(delimiter) >= _ROW_LIKE for cell in cells for line in cell.split("\n")[1:]):
                raise csv.Error("a quotation mark on an earlier line is never closed")
            yield start + reader.line_num, [" ".join(cell.split()) for cell in cells]
    except csv.Error as error:
        raise UsageError(f"{path}, line {start + reader.line_num}: {error}") from None


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[ -]", "_", cell.lower()) for cell in cells]
