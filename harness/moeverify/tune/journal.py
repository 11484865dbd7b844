"""A tuning's folder. Each step is on disk as soon as it ends."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from moeverify.errors import UsageError
from moeverify.outcome import Status
from moeverify.records.folder import RunFolder, read_lines
from moeverify.records.judged import sources_of
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import Result
from moeverify.records.sources import hashes_here
from moeverify.records.stored import opening, restored, versioned_json, versioned_text
from moeverify.runner.recording import command_line, new_folder, refuse_edits
from moeverify.tune.steps import TuningStep

FORMAT_VERSION = 1

_HEADER = "tuning.json"
_STEPS = "steps.jsonl"


class Journal:
    """`setting` is all that a step's results depend on besides the step, by name."""

    def __init__(self, out: Path | None, resume: bool, setting: dict[str, Any]) -> None:
        if resume and out is None:
            raise UsageError("--resume needs the --out of the tuning to complete")
        self.folder = RunFolder(out or new_folder())
        self.done: dict[TuningStep, Sequence[Result]] = {}
        path = self.folder.path
        try:
            if self.folder.holds_run:
                raise UsageError(f"{path} holds a run, not a tuning; give another --out")
            if not (path / _HEADER).exists():
                self.folder.write(_STEPS, "")
                self.folder.write(_HEADER, versioned_text({"command": command_line(), **setting}, FORMAT_VERSION))
            elif resume:
                self._resume(setting)
            else:
                raise UsageError(f"{path} already holds a tuning; give another --out, or --resume to complete it")
        except UsageError:
            self.close()
            raise

    def add(self, step: TuningStep, results: Sequence[Result]) -> None:
        self.folder.append_text(_STEPS, _line(step, results))
        self.done[step] = results

    def close(self) -> None:
        self.folder.close()

    def _resume(self, setting: dict[str, Any]) -> None:
        """A step that gave no verdict is taken again, and so is one whose line a kill has torn."""
        header_path, steps_path = self.folder.path / _HEADER, self.folder.path / _STEPS
        with opening(header_path):
            header = versioned_json(header_path, header_path.read_bytes(), FORMAT_VERSION)
            before, now = (restored(_Kernels, stored).kernels for stored in (header, setting))
        header, setting = {**header, "kernels": before}, {**setting, "kernels": now}
        if different := [name for name, value in setting.items() if header.get(name) != value]:
            what = " and ".join(different)
            raise UsageError(f"--resume: the earlier tuning had other {what}. It was: {header.get('command')}")
        for line in read_lines(steps_path, _Line):
            if all(result.status is not Status.INVALID for result in line.results):
                self.done[TuningStep(line.kind, line.entrants)] = line.results
        recorded = sources_of(before.values(), (result for results in self.done.values() for result in results))
        refuse_edits(recorded, sources_of(now.values(), ()), header_path.stat().st_mtime, hashes_here)
        self.folder.write(_STEPS, "".join(_line(*pair) for pair in self.done.items()))


@dataclass(frozen=True)
class _Kernels:
    kernels: dict[str, KernelInfo] = field(default_factory=dict)


@dataclass(frozen=True)
class _Line(TuningStep):
    results: list[Result]

    def __post_init__(self) -> None:
        if not self.entrants or len(self.results) != len(self.entrants):
            raise ValueError("a step needs one result for each entrant")


def _line(step: TuningStep, results: Sequence[Result]) -> str:
    return json.dumps({**asdict(step), "results": [result.to_json() for result in results]}) + "\n"
