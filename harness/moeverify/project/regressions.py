"""The regression file: case ids that every run includes, one to a line."""

import codecs
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from moeverify.cases.case import Case
from moeverify.errors import UsageError, missing_file
from moeverify.ops import parse_case
from moeverify.project.files import project_folders, text_of
from moeverify.project.pyproject import settings_in
from moeverify.records.stored import refuse_newer

FORMAT_VERSION = 1
DEFAULT_NAME = "moeverify-regressions.txt"

_HEADER = f"# moeverify regressions, format {FORMAT_VERSION}. Every run includes these cases."
_VERSION = re.compile(r"#\s*moeverify regressions,\s*format\s*([0-9]{1,9})", re.IGNORECASE)


@dataclass(frozen=True)
class Regressions:
    path: Path
    cases: list[Case]


def regression_path(given: Path | None) -> Path:
    """The nearest from here up that pyproject.toml names or that has the default name. Else a new one at the root."""
    return given or _nearest()[0]


def read_regressions(given: Path | None) -> Regressions:
    path, pyproject = (given, None) if given else _nearest()
    if not path.exists():
        missing = missing_file("regression file", path)
        if pyproject:
            raise UsageError(f"{pyproject}, [tool.moeverify]: {missing} To start that file, run `moeverify save ID`")
        if given or path.is_symlink():
            raise missing
        return Regressions(path, [])
    cases = []
    for number, line in enumerate(text_of(path).splitlines(), start=1):
        if version := _VERSION.search(line):
            refuse_newer(path, int(version[1]), FORMAT_VERSION)
        if case_id := " ".join(line.partition("#")[0].split()):
            try:
                cases.append(parse_case(case_id))
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
    return Regressions(path, list(dict.fromkeys(cases)))


def save_regression(path: Path, case: Case, note: str) -> bool:
    """False if the file has it already. What is there stays as it is, and so do its encoding and line ends."""
    lock = path.with_name(f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock), path.open("a+b") as file:
            if case in read_regressions(path).cases:
                return False
            text, comment = text_of(path), " ".join(note.split())
            lines = [f"{case.id}  # {comment}" if comment else case.id, ""]
            if not text.strip():
                lines.insert(0, _HEADER)
            end = "\r\n" if "\r\n" in text else "\n"
            file.seek(0)
            encoding = _encoding_after(file.read(4))
            start = end if text and not text.endswith(("\n", "\r")) else ""
            file.write((start + end.join(lines)).encode(encoding, errors="backslashreplace"))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if lock.is_file():
            lock.unlink(missing_ok=True)
    return True


def _encoding_after(start: bytes) -> str:
    """Of a file that begins so, in a form that writes no second byte order mark."""
    name = json.detect_encoding(start).removesuffix("-sig")
    order = "-le" if start.startswith(codecs.BOM_UTF16_LE) else "-be"
    return name + order if name in ("utf-16", "utf-32") else name


def _nearest() -> tuple[Path, Path | None]:
    """(the file, the pyproject.toml that names it if one does)."""
    for folder in project_folders():
        pyproject = folder / "pyproject.toml"
        if name := (settings_in(pyproject) or {}).get("regressions"):
            return Path(os.path.relpath(folder / name)), pyproject
        if os.path.lexists(folder / DEFAULT_NAME):
            break
    return Path(os.path.relpath(folder / DEFAULT_NAME)), None
