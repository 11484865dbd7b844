"""The user's project, and its text and TOML files."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moeverify.errors import UsageError, unknown
from moeverify_kernels import table_files

MOST_BYTES = 1 << 24

TEXT, NUMBER, WHOLE, SWITCH, TEXTS, LIST = (
    "text in quotes",
    "a number",
    "a whole number",
    "true or false",
    "a list of texts in quotes",
    "a list",
)
_TYPES = {TEXT: (str,), NUMBER: (int, float), WHOLE: (int,), SWITCH: (bool,), TEXTS: (list,), LIST: (list,)}


@contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except table_files.TableError as error:
        raise UsageError(str(error)) from None


def text_of(path: Path) -> str:
    with as_usage_errors():
        return table_files.text_of(path, MOST_BYTES)


def project_folders() -> list[Path]:
    """From here up to the root of the repository. Outside one, only this folder."""
    folders = [Path.cwd(), *Path.cwd().parents]
    root = next((folder for folder in folders if (folder / ".git").exists()), folders[0])
    return folders[: folders.index(root) + 1]


def read_toml(path: Path) -> dict[str, Any]:
    """Text that was pasted from a web page has spaces that do not break."""
    text = re.sub(r"\r\n?", "\n", text_of(path)).replace("\xa0", " ")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def checked(table: object, kinds: Mapping[str, str], required: tuple[str, ...] = ()) -> dict[str, Any]:
    """The table with its keys as Python spells them, if each is known and holds its kind of value."""
    if not isinstance(table, dict):
        raise UsageError(f"{table!r} is not a table")
    for key, value in table.items():
        if key not in kinds:
            raise unknown("key", key, kinds)
        if type(value) not in _TYPES[kinds[key]] or (kinds[key] == TEXTS and not all(type(v) is str for v in value)):
            raise UsageError(f"{key} must be {kinds[key]}, not {value!r}")
        if isinstance(value, str) and not value.strip():
            raise UsageError(f"{key} must not be empty")
    if missing := [key for key in required if key not in table]:
        raise UsageError(f"it needs a `{missing[0]}`")
    return {key.replace("-", "_"): value for key, value in table.items()}


@contextmanager
def reading(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
