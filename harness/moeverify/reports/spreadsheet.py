"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Mapping, Sequence
from functools import cache

from moeverify.reports.text import printable

# A spreadsheet takes the first four for a formula, and hides the apostrophe.
_NEEDS_APOSTROPHE = ("=", "+", "-", "@", "'")


def csv_text(rows: Sequence[Mapping[str, str]], columns: Sequence[str] = ()) -> str:
    """With these columns, and then any others that a row has."""
    header = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    lines = [header, *([row.get(name, "") for name in header] for row in rows)]
    text, cell = io.StringIO(), cache(_cell)  # Most cells recur.
    csv.writer(text, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue()


def _cell(text: str) -> str:
    return "'" * text.lstrip().startswith(_NEEDS_APOSTROPHE) + printable(text)
