"""The run folder. Each result is on disk as soon as it is known."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from moeverify.errors import UsageError
from moeverify.results.part import Part, parsed_fields
from moeverify.results.result import Result
from moeverify.results.run import Run
from moeverify.results.stored import from_known

FORMAT_VERSION = 1


class RunFolder:
    """Held by one process from creation until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock")
        with self._writing():
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise UsageError(f"another run is writing to {path}; give this one its own --out") from None

    @property
    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in ("run.json", "results.jsonl"))

    def save(self, run: Run) -> None:
        """Write the whole run."""
        self.write("results.jsonl", "".join(map(_line, run.results)))
        self.save_header(run)

    def save_header(self, run: Run) -> None:
        header = asdict(replace(run, results=[]))
        del header["results"]
        hardware = header.pop("machine")
        versions = hardware.pop("versions")
        header = {"format_version": FORMAT_VERSION, "hardware": hardware, "versions": versions, **header}
        self.write("run.json", json.dumps(header, indent=1) + "\n")

    def append(self, result: Result) -> None:
        self.append_text("results.jsonl", _line(result))

    def append_text(self, name: str, text: str) -> None:
        with self._writing(), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def write(self, name: str, text: str) -> None:
        """Replace a file in one step, so that a kill leaves the old one or the new one."""
        draft = self.path / f".{name}.{os.getpid()}"
        with self._writing():
            draft.write_text(text, encoding="utf-8", errors="replace")
            draft.replace(self.path / name)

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
    """A last line that a kill has torn is left out, so its case counts as not run."""
    try:
        header = json.loads((path / "run.json").read_text(encoding="utf-8-sig"))
        version = header.pop("format_version")
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version}; this moeverify reads up to {FORMAT_VERSION}")
        header["machine"] = {**header["hardware"], "versions": header["versions"]}
        parts, results = list(map(Part.from_json, header.get("parts", ()))), _results(path / "results.jsonl")
        return from_known(Run, {**header, **parsed_fields(header), "parts": parts, "results": results})
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} is not a run folder: cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path / 'run.json'} is damaged: {error!r}") from None


def _results(path: Path) -> list[Result]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    results = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                results.append(Result.from_json(json.loads(line)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if number < len(lines):
                raise UsageError(f"{path}, line {number}, is damaged: {error!r}") from None
    return results


def _line(result: Result) -> str:
    return json.dumps(result.to_json()) + "\n"
