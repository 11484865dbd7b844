"""The run folder. Each result is on disk as soon as it is known."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from moeverify.errors import UsageError
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.records.stored import Damage, Value, json_object, opening, restored, versioned_json, versioned_text

FORMAT_VERSION = 1
HEADER, RESULTS = "run.json", "results.jsonl"


class RunFolder:
    """Held by one process from creation until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock")
        with self._writing():
            path.mkdir(parents=True, exist_ok=True)
            if (path / ".lock").is_symlink():  # Locking would empty the file that it leads to.
                (path / ".lock").unlink()
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise UsageError(f"another run is writing to {path}; give this one its own --out") from None

    @property
    def holds_run(self) -> bool:
        """A kill between the first two writes leaves an empty file of results, which is no run."""
        results = self.path / RESULTS
        return (self.path / HEADER).exists() or (results.exists() and results.stat().st_size > 0)

    def save(self, run: Run) -> None:
        """Write the whole run."""
        self.write(RESULTS, "".join(map(_line, run.results)))
        self.save_header(run)

    def save_header(self, run: Run) -> None:
        header = asdict(replace(run, results=[]))
        del header["results"]
        hardware = header.pop("machine")
        versions = hardware.pop("versions")
        self.write(HEADER, versioned_text({"hardware": hardware, "versions": versions, **header}, FORMAT_VERSION))

    def append(self, result: Result) -> None:
        self.append_text(RESULTS, _line(result))

    def append_text(self, name: str, text: str) -> None:
        with self._writing(), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def write(self, name: str, text: str) -> None:
        """Replace a file in one step, so that a kill or a full disk leaves the old one or the new one."""
        draft = self.path / ".draft"
        with self._writing():
            # In a folder that someone sent, it could be a link to a file elsewhere.
            draft.unlink(missing_ok=True)
            try:
                with draft.open("x", encoding="utf-8", errors="replace") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.path / name)
            finally:
                draft.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()
        (self.path / ".lock").unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write to {self.path}: {error.strerror or error}") from None


def load_run(path: Path) -> Run:
    if not (path / HEADER).exists():
        raise UsageError(f"{path} is not a run folder: it has no {HEADER}")
    with opening(path / HEADER):
        header = versioned_json(path, (path / HEADER).read_bytes(), FORMAT_VERSION)
        if not isinstance(hardware := header.get("hardware"), dict):
            raise Damage("must be an object", "hardware")
        run = restored(Run, {**header, "machine": {**hardware, "versions": header.get("versions")}})
    return replace(run, results=read_lines(path / RESULTS, Result))


def read_lines(path: Path, kind: type[Value]) -> list[Value]:
    """A last line that a kill has torn is left out, so its work counts as not done."""
    with opening(path):
        data = path.read_bytes()
    lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), errors="replace"))
    values = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                values.append(restored(kind, json_object(line)))
        except Damage as damage:
            if number < len(lines):
                raise UsageError(f"{path}, line {number}, is damaged: {damage}") from None
    return values


def _line(result: Result) -> str:
    return json.dumps(result.to_json()) + "\n"
