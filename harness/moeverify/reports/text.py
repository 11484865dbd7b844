"""Keeping users' text as text, in a terminal, a page or a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from functools import cache

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|#~&!$@]|(?<=www)\.|:(?=//)")

# A spreadsheet takes the first four for a formula, and hides the apostrophe.
_NEEDS_APOSTROPHE = ("=", "+", "-", "@", "'")


def printable(text: object) -> str:
    """Spell out control characters, which a terminal would obey and XML forbids, and those that reorder a line."""
    plain = str(text)
    return plain if plain.isprintable() else _CONTROL.sub(lambda found: ascii(found[0])[1:-1], plain)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count != 1 else ''}"


def markdown_text(text: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(printable(text).split()))


def markdown_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"


def csv_text(rows: Sequence[Mapping[str, str]], columns: Sequence[str] = ()) -> str:
    """With these columns, and then any others that a row has."""
    header = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    lines = [header, *([row.get(name, "") for name in header] for row in rows)]
    text, cell = io.StringIO(), cache(_cell)  # Most cells recur.
    csv.writer(text, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue()


def _cell(text: str) -> str:
    return ("'" if text.lstrip().startswith(_NEEDS_APOSTROPHE) else "") + printable(text)
