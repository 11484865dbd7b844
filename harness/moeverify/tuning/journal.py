"""A tuning's folder. Each step is on disk as soon as it ends."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moeverify.errors import UsageError
from moeverify.outcome import Status
from moeverify.results.folder import RunFolder
from moeverify.results.result import Result
from moeverify.runs.recording import command_line, new_folder
from moeverify.tuning.steps import Step

FORMAT_VERSION = 1

_HEADER = "tuning.json"
_STEPS = "steps.jsonl"


class Journal:
    """`setting` is all that a step's results depend on besides the step, by name."""

    def __init__(self, out: Path | None, resume: bool, setting: dict[str, Any]) -> None:
        if resume and out is None:
            raise UsageError("--resume needs the --out of the tuning to complete")
        self.folder = RunFolder(out or new_folder())
        self.done: dict[Step, Sequence[Result]] = {}
        path = self.folder.path
        try:
            if self.folder.holds_run:
                raise UsageError(f"{path} holds a run, not a tuning; give another --out")
            if not (path / _HEADER).exists():
                self.folder.write(_STEPS, "")
                header = {"format_version": FORMAT_VERSION, "command": command_line(), **setting}
                self.folder.write(_HEADER, json.dumps(header, indent=1) + "\n")
            elif resume:
                self._resume(setting)
            else:
                raise UsageError(f"{path} already holds a tuning; give another --out, or --resume to complete it")
        except UsageError:
            self.close()
            raise

    def add(self, step: Step, results: Sequence[Result]) -> None:
        self.folder.append_text(_STEPS, _line(step, results))
        self.done[step] = results

    def close(self) -> None:
        self.folder.close()

    def _resume(self, setting: dict[str, Any]) -> None:
        """A step that gave no verdict is taken again, and so is one whose line a kill has torn."""
        place = str(self.folder.path / _HEADER)
        try:
            header = json.loads(self._text(_HEADER))
            if (version := header["format_version"]) > FORMAT_VERSION:
                raise UsageError(f"{place} has format version {version}; this moeverify reads up to {FORMAT_VERSION}")
            if different := [name for name, value in setting.items() if header[name] != value]:
                what = " and ".join(different)
                raise UsageError(f"--resume: the earlier tuning had other {what}. It was: {header['command']}")
            for number, line in enumerate(self._text(_STEPS).split("\n")[:-1], start=1):
                place = f"{self.folder.path / _STEPS}, line {number},"
                if line.strip():
                    self._recall(json.loads(line))
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{place} is damaged: {error!r}") from None
        self.folder.write(_STEPS, "".join(_line(*pair) for pair in self.done.items()))

    def _recall(self, row: dict[str, Any]) -> None:
        results = [Result.from_json(result) for result in row["results"]]
        if all(result.status is not Status.INVALID for result in results):
            self.done[Step.from_json(row)] = results

    def _text(self, name: str) -> str:
        try:
            return (self.folder.path / name).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise UsageError(f"--resume: cannot read {error.filename}: {error.strerror}") from None


def _line(step: Step, results: Sequence[Result]) -> str:
    return json.dumps({**asdict(step), "results": [result.to_json() for result in results]}) + "\n"
