"""How long this checkout makes its user wait, as a share of what another does on the same machine and the same ids.

    python -m moeverify_suites.waiting OTHER_CHECKOUT [--table CSV] [--only NAME]...

Each command starts from an empty compile cache, and is timed once.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from moeverify.records.folder import load_run
from moeverify.suites.models import LAYERS

_CHECKOUT = Path(__file__).parents[2]
_SMALL_CASE = "wgrad:T=33,E=4,top_k=2,N=64,K=64"
_SMALL_NIGHT = f"""
[tool.moeverify]
kernels = ["moe_wgrad", "moe_dgrad"]
suites = ["smoke"]
fuzz-minutes = 0.02
compile = []
bench-cases = ["{_SMALL_CASE}", "dgrad:T=33"]
bench-seconds = 0.05
"""


def _command(arguments: Sequence[str], checkout: Path, folder: Path) -> float:
    environment = {**os.environ, "PYTHONPATH": "", "TRITON_CACHE_DIR": str(folder / "cache")}
    began = time.monotonic()
    command = [sys.executable, str(checkout.resolve() / "harness"), *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{checkout} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.monotonic() - began


def _night(checkout: Path, folder: Path) -> float:
    (folder / "pyproject.toml").write_text(_SMALL_NIGHT)
    return _command(["nightly"], checkout, folder)


def _judging(case_id: str, checkout: Path, folder: Path) -> float:
    """Of the second of two cases, when the kernel has been compiled."""
    _command(["run", "-n1", "--out=out", *(f"--case={case_id},seed={seed}" for seed in (0, 1))], checkout, folder)
    return load_run(folder / "out").results[-1].seconds


def main(
    other: Path,
    table: Annotated[Path | None, typer.Option(help="One of aiter's, whose rows are checked.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="first, rows, night, stage1 or stage2.")] = None,
) -> None:
    stages = LAYERS["DeepSeek-V4"].case_ids(8192)
    measures: dict[str, Callable[[Path, Path], float]] = {
        "first": partial(_command, ["run", f"--case={_SMALL_CASE}"]),
        **({"rows": partial(_command, ["run", f"--shapes={table.resolve()}"])} if table else {}),
        "night": _night,
        **{case_id.partition(":")[0]: partial(_judging, case_id) for case_id in stages},
    }
    for name in only or measures:
        seconds = []
        for checkout in (other, _CHECKOUT):
            with tempfile.TemporaryDirectory() as folder:
                seconds.append(measures[name](checkout, Path(folder)))
        print(f"{name}: {seconds[1]:.2f} s against {seconds[0]:.2f} s, or {seconds[1] / seconds[0]:.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
