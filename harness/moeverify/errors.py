"""Errors that are the user's to fix."""

import os
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path


class UsageError(ValueError):
    """Bad input or an unfit environment. The message is shown as it is, with no traceback."""


def unknown(what: str, given: str, known: Iterable[str]) -> UsageError:
    choices = list(known)
    return UsageError(f"unknown {what} {given!r}.{did_you_mean(given, choices)} Known: {', '.join(choices) or 'none'}")


def missing_file(what: str, given: Path) -> UsageError:
    """Suggests the nearest name at the first step of the path that does not exist."""
    step = next((step for step in reversed((given, *given.parents)) if not os.path.exists(step)), given)  # noqa: PTH110
    try:
        names = [entry.name for entry in step.parent.iterdir()]
    except OSError:
        names = []
    guess = did_you_mean(step.name, names, prefix=str(step).removesuffix(step.name))
    return UsageError(f"there is no {what} {str(given)!r}.{guess}")


def did_you_mean(given: str, choices: Sequence[str], prefix: str = "") -> str:
    nearest = [choice for choice in choices if choice.lower() == given.lower()] or get_close_matches(given, choices, 1)
    return f" Did you mean {prefix + nearest[0]!r}?" if nearest else ""
