"""moeverify calibrate"""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from moeverify.errors import UsageError


def calibrate(
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="By default reports/calibration/ARCH.json.")
    ] = None,
) -> None:
    """Measure how this GPU's matrix cores accumulate, for use as `run --calibration FILE`.

    Exit status 1 if the device is worse than the built-in model of its architecture.
    """
    from moeverify.calibrate.device import calibrate_gpu, calibration_lines
    from moeverify.child.target import Conditions
    from moeverify.runner.planning import Planner

    with closing(Planner(Conditions())) as planner:
        calibration = calibrate_gpu(planner.machine)
    print("\n".join(calibration_lines(calibration)))
    path = out or Path("reports", "calibration", f"{calibration.arch}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(calibration.to_text(), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    print(f"To judge by this model: moeverify run --calibration {shlex.quote(str(path))}")
    raise typer.Exit(1 if calibration.shortfalls else 0)
