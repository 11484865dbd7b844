"""Keeping users' text as text."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|#~&!$@]|(?<=www)\.|:(?=//)")


def printable(text: object) -> str:
    """Spell out control characters, which a terminal would obey and XML forbids, and those that reorder a line."""
    plain = str(text)
    return plain if plain.isprintable() else _CONTROL.sub(lambda found: ascii(found[0])[1:-1], plain)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def markdown_text(text: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(printable(text).split()))


def markdown_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"
