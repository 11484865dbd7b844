"""Every stored thing says which version of its format it has."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from moeverify.errors import UsageError
from moeverify.results.stored import Damage


def refuse_newer(place: object, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(
            f"{place} has format version {version}; this moeverify reads up to {newest}. Upgrade moeverify to open it"
        )


def versioned_json(place: object, text: bytes | str, newest: int) -> dict[str, Any]:
    """The object, less its `format_version`."""
    stored = json_object(text)
    if type(version := stored.pop("format_version", None)) is not int or version < 1:
        raise Damage("must be a whole number from 1", "format_version")
    refuse_newer(place, version, newest)
    return stored


def versioned_text(stored: dict[str, Any], version: int) -> str:
    return json.dumps({"format_version": version, **stored}, indent=1) + "\n"


def json_object(text: bytes | str) -> dict[str, Any]:
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damage(f"it is not JSON: {error}") from None
    if not isinstance(stored, dict):
        raise Damage("it is not a JSON object")
    return stored


@contextmanager
def opening(place: object) -> Iterator[None]:
    """What is wrong with a stored file is for its user to mend."""
    try:
        yield
    except Damage as damage:
        raise UsageError(f"{place} is damaged: {damage}") from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or place}: {error.strerror}") from None
