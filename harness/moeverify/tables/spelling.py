"""Telling a misspelt name from another name, in files that may rightly hold names that we do not know."""

from collections.abc import Iterable
from difflib import SequenceMatcher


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
