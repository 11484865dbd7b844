"""Numbers as people and spreadsheets write them. A ValueError's message continues a column's name."""

import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_GROUPING_SPACE = re.compile(r"(?<=[0-9])[ _'\u2019](?=[0-9]{3}\b)")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,][0-9]*)?")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+|(?=[.,][0-9]))(?:([.,])[0-9]*)?(?:[eE][+-]?[0-9]{1,3})?")
_MOST_DIGITS = 18


def whole_number(text: str) -> int:
    """16, 16.0 and 16,0 are the same. 7.168 and 7,168 are refused, as they may be thousands or not."""
    plain = _plain(text)
    if _THOUSANDS.fullmatch(plain):
        raise ValueError(f"is {text!r}, which is ambiguous; write it without a thousands separator")
    value = Decimal(plain.replace(",", ".")) if _DECIMAL.fullmatch(plain) else None
    if value is None or value.adjusted() >= _MOST_DIGITS or value != int(value):
        raise ValueError(f"must be a whole number, not {text!r}")
    if int(value.as_tuple().exponent) > 0:
        raise ValueError(f"is {text!r}, which may have been rounded; write all its digits")
    return int(value)


def real_number(text: str, decimal_marks: str) -> float:
    """1.2% is 0.012. Whether 8,087 is eight or eight thousand depends on the table's `decimal_marks`."""
    plain = _plain(text)
    is_percentage = plain.endswith("%")
    if is_percentage:
        plain = plain[:-1].rstrip()
    elif either := _MAYBE_THOUSANDS.fullmatch(plain):
        # aiter writes points, so a point needs no evidence.
        marks = decimal_marks or ("." if either[1] == "." else ".,")
        if len(marks) > 1:
            raise ValueError(f"is {text!r}, which is ambiguous; use decimal points and no thousands separators")
        plain = plain if either[1] == marks else plain.replace(either[1], "")
    elif grouped := _THOUSANDS.fullmatch(plain):
        plain = plain.replace(grouped[1], "")
    if _DECIMAL.fullmatch(plain):
        value = float(Decimal(plain.replace(",", ".")) / (100 if is_percentage else 1))
        if math.isfinite(value):
            return value
    raise ValueError(f"must be a finite number, not {text!r}")


def decimal_marks_in(texts: Iterable[str]) -> str:
    """The marks that these numbers use where they cannot be separating thousands: ".", ",", both or neither."""
    marks = set()
    for plain in map(_plain, texts):
        if grouped := _THOUSANDS.fullmatch(plain):
            marks.add((grouped[3] or "")[:1])
        elif decimal := _DECIMAL.fullmatch(plain):
            marks.add(decimal[1] or "")
    return "".join(sorted(marks))


def _plain(text: str) -> str:
    return _GROUPING_SPACE.sub("", unicodedata.normalize("NFKC", text)).replace("\u2212", "-")
