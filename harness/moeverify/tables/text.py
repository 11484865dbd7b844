"""The text of a user's file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moeverify.errors import UsageError
from moeverify_kernels import table_files

MOST_BYTES = 1 << 24


@contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except table_files.TableError as error:
        raise UsageError(str(error)) from None


def text_of(path: Path) -> str:
    with as_usage_errors():
        return table_files.text_of(path, MOST_BYTES)
