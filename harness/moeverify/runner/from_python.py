"""`moeverify.run`. It starts the command, since a notebook's signals and CUDA context are not ours to touch."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import PIPE, Popen
from typing import TYPE_CHECKING, Any

import cloudpickle

from moeverify.api import spec_of
from moeverify.errors import UsageError
from moeverify.records.folder import HEADER, load_run
from moeverify.reports.frames import stored_results
from moeverify.runner.recording import new_folder

if TYPE_CHECKING:
    from pandas import DataFrame

_IS_WITHIN_A_RUN = "_MOEVERIFY_WITHIN_RUN"
_UNPICKLING = """import pathlib
import pickle

{name} = pickle.loads(pathlib.Path(__file__).with_suffix(".pickle").read_bytes())
"""


def run(
    kernels: Sequence[str | Callable[..., Any]], options: Mapping[str, Sequence[object]], out: Path | None
) -> DataFrame:
    """`options` has the values of each option of the command, and True for a flag."""
    if os.environ.get(_IS_WITHIN_A_RUN):
        raise UsageError(
            "moeverify.run was called while a run imported this file. Put it under `if __name__ == '__main__':`"
        )
    if out and (out / HEADER).exists():
        raise UsageError(f"{out} already holds a run; give another `out`")
    folder = out or new_folder()
    try:
        specs = [kernel if isinstance(kernel, str) else _spec(kernel, folder, n) for n, kernel in enumerate(kernels, 1)]
        given = {**options, "kernel": specs, "out": [folder]}
        _call(
            [f"--{name}" if value is True else f"--{name}={value}" for name in given for value in given[name]], folder
        )
    finally:
        if not out and not any(folder.iterdir()):
            folder.rmdir()
    if (stored := load_run(folder)).exit_status == 2:
        # A table with no failure in it would look like a pass.
        warnings.warn(stored.headline, RuntimeWarning, stacklevel=3)
    return stored_results([folder])


def _call(arguments: list[str], folder: Path) -> None:
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = {**os.environ, "PYTHONPATH": path, _IS_WITHIN_A_RUN: "1"}
    command = [sys.executable, "-P", "-m", "moeverify", "run", *arguments]
    with Popen(command, env=environment, stdout=PIPE, stderr=PIPE, errors="replace") as process:
        try:
            output, errors = process.communicate()
        except KeyboardInterrupt:
            process.terminate()
            process.communicate()
            raise
    print(output, end="")  # A notebook shows only what goes through sys.stdout.
    if not (folder / HEADER).exists():
        raise UsageError(errors.strip().removeprefix("moeverify: "))


def _spec(kernel: Callable[..., Any], folder: Path, number: int) -> str:
    """A function that no file holds, as in a notebook, is kept in the run folder, where `repro` finds it too."""
    try:
        return spec_of(kernel)
    except UsageError:
        name = getattr(kernel, "__name__", "")
    try:
        pickled = cloudpickle.dumps(kernel)
    except Exception as error:
        raise UsageError(
            f"{kernel!r} cannot be sent to another process ({error}). A Triton function must be reached through its "
            "module, as in `my_kernels.gemm[grid]`. Or write the kernel to a file, and give 'file.py:name'"
        ) from None
    name, stem = name if name.isidentifier() else "kernel", (folder / f"kernel_{number}").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".pickle").write_bytes(pickled)
    stem.with_suffix(".py").write_text(_UNPICKLING.format(name=name), encoding="utf-8")
    return f"{stem}.py:{name}"
