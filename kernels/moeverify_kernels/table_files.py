"""Text and CSV as people save them. The harness reads its tables with this too, so a file reads alike in both."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

DELIMITERS = ",;\t|"

# A row that begins with a spreadsheet's error value is no comment.
_COMMENT = re.compile(r"\s*(```|#(?!N/A|(DIV/0|REF|VALUE|NUM|NULL)!|NAME\?))")


class TableError(ValueError):
    """A table cannot be read. The message names the file, and the line if there is one."""


def text_of(path: Path, most_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes and most_bytes + 1)
    except OSError as error:
        raise TableError(f"cannot read {path}: {error.strerror}") from None
    if most_bytes and len(data) > most_bytes:
        raise TableError(f"{path} is larger than the limit of {most_bytes >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TableError(f"{path} is a workbook or an archive; save it as CSV or plain text")
    # Only titles and comments can hold anything but ASCII, so a legacy code page does no harm.
    return data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "").replace("\x1a", "")


def lines_of(text: str) -> list[str]:
    return io.StringIO(text, newline=None).readlines()


def records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record from `lines[start]` on, with the number of its last line. A comment has none."""
    uncommented = ("\n" if _COMMENT.match(line) else line for line in lines[start:])
    reader = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield start + reader.line_num, cells
    except csv.Error as error:
        raise TableError(f"{path}, line {start + reader.line_num}: {error}") from None
