"""Errors that are the user's to fix, and guesses at what a misspelt name meant."""

import os
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches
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


def squashed(name: str) -> str:
    """Without what people vary and still mean the same: case, spaces, hyphens and underscores."""
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def meant_by(given: str, names: Iterable[str], most_slips: int = 1) -> str | None:
    """The nearest name within so many slips. A slip is a letter that is added, lost, changed or out of place."""
    near = [name for name in names if abs(len(squashed(name)) - len(squashed(given))) <= most_slips]
    nearest = min(near, key=lambda name: _slips(given, name), default=None)
    return nearest if nearest and _slips(given, nearest) <= most_slips else None


def _slips(given: str, name: str) -> int:
    first, second = squashed(given), squashed(name)
    shared = sum(block.size for block in SequenceMatcher(None, first, second).get_matching_blocks())
    return max(len(first), len(second)) - shared
