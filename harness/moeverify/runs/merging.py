"""From several run folders to one."""

from collections.abc import Sequence
from pathlib import Path

from moeverify.errors import UsageError
from moeverify.results.folder import load_run
from moeverify.results.merging import merged
from moeverify.results.run import Run
from moeverify.runs.recording import Recorder, command_line


def merge_into(out: Path, folders: Sequence[Path]) -> Run:
    """Writes a run folder with its reports. The merged folders stay as they are."""
    if not folders:
        raise UsageError("there is no run to merge")
    run = merged([load_run(folder) for folder in folders], command_line())
    Recorder(run, out).finish()
    return run
