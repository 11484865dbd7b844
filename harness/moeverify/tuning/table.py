"""The tuned table, which several runs may be updating."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from moeverify.errors import UsageError
from moeverify.reports.spreadsheet import csv_text
from moeverify.tuning.entries import are_rivals
from moeverify_kernels.tuned import Entry, TableError, read_table


class Replacement(NamedTuple):
    """With no `old` it adds an entry, and with no `new` it removes one."""

    old: Entry | None
    new: Entry | None


class TunedTable:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self) -> list[Entry]:
        """Taking the lock shows now, and not after hours of tuning, whether the table can be written."""
        with self._locked() as path:
            return read_table(path) if path.exists() else []

    def apply(self, replacements: Sequence[Replacement]) -> list[Replacement]:
        """Returns those that were not made, because another run has written that entry since it was read."""
        with self._locked() as path:
            before = read_table(path) if path.exists() else []
            entries, outdated = list(before), []
            for old, new in replacements:
                subject = new or old
                assert subject is not None
                at = next((at for at, entry in enumerate(entries) if are_rivals(entry, subject)), len(entries))
                present = [(entry.key, entry.config) for entry in entries[at : at + 1]]
                if present == ([(old.key, old.config)] if old else []):
                    entries[at : at + 1] = [new] if new else []
                else:
                    outdated.append(Replacement(old, new))
            if entries != before:
                _write(path, csv_text([entry.cells for entry in entries], list((before or entries)[0].cells)))
        return outdated

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        try:
            path = self.path.resolve()  # A link must stay a link.
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                yield path
        except TableError as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror or error}") from None


def _write(path: Path, text: str) -> None:
    """In one step, so that a kill or a full disk leaves the old table, and a kernel never reads half of one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
