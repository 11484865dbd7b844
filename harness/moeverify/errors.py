"""Errors that are the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Bad input or an unfit environment. The message is shown as it is, with no traceback."""


def unknown(what: str, given: str, known: Iterable[str]) -> UsageError:
    choices = list(known)
    nearest = [choice for choice in choices if choice.lower() == given.lower()]
    nearest = nearest or get_close_matches(given, choices, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"unknown {what} {given!r}.{guess} Known: {', '.join(choices) or 'none'}")
