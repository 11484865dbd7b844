"""Running one command of a night. Each has a process of its own, so that no step can end the night."""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from moeverify.errors import UsageError
from moeverify.records.folder import load_run
from moeverify.records.night import Step
from moeverify.records.run import Run
from moeverify.reports.text import printable
from moeverify.runner.repro import program


class Steps:
    def __init__(self, folder: Path, launcher: Sequence[str]) -> None:
        self._folder, self._launcher = folder / "steps", launcher
        self.taken: list[Step] = []
        self.is_interrupted = False

    def note(self, step: Step) -> None:
        self.taken.append(step)
        print(printable(f"{step.name}: {step.outcome}. {step.message}"), file=sys.stderr, flush=True)

    def take(self, name: str, arguments: Sequence[str]) -> Run | None:
        """Whatever the command recorded, even if it did not end."""
        if self.is_interrupted:
            self.note(Step(name, "failed", "The night was interrupted."))
            return None
        out = self._folder / f"{len(self.taken) + 1:02}-{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:80]}"
        log, began = out.with_suffix(".log"), time.monotonic()
        run, trouble = None, None
        try:
            status = self._call([*self._launcher, *arguments, f"--out={out}"], log)
            run = load_run(out) if (out / "run.json").exists() else None
            if self.is_interrupted:
                trouble = "The night was interrupted."
            elif not (run and run.finished) or run.missing or status != run.exit_status:
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                trouble = f"It ended with status {status}: {last_line or 'no message'} (see {log})"
        except (OSError, UsageError) as error:
            trouble = str(error)
        outcome = ("done", run.headline) if run and not trouble else ("failed", str(trouble))
        self.note(Step(name, *outcome, shlex.join([*program(), *arguments]), round(time.monotonic() - began, 1)))
        return run

    def _call(self, command: list[str], log: Path) -> int:
        self._folder.mkdir(exist_ok=True)
        with (
            log.open("wb") as file,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT) as process,
        ):
            try:
                return process.wait()
            except KeyboardInterrupt:
                self.is_interrupted = True
                process.terminate()
                return process.wait()
