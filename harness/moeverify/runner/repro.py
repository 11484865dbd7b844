"""The command that reproduces a result."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from moeverify.cases.case import Case
from moeverify.child.target import Conditions


def repro_command(case: Case, spec: str, formats: str, conditions: Conditions, after: Sequence[Case] = ()) -> str:
    command = [*program(), "repro", case.id, "--kernel", spec, "--arch", formats]
    for earlier in after:
        command += ["--after", earlier.id]
    if conditions.timeout is not None:
        command += ["--timeout", f"{conditions.timeout:g}"]
    if conditions.calibration is not None:
        command += ["--calibration", conditions.calibration]
    if conditions.avoids_gpus:
        command.append("--simulate" if conditions.simulate else "--interpret")
    return shlex.join(command)


def pytest_command(case: Case, spec: str, formats: str) -> str:
    options = ("--moe-case", case.id, "--moe-kernel", spec, "--moe-arch", formats)
    return shlex.join(["pytest", "--pyargs", "moeverify_suites", *options])


@cache
def program() -> tuple[str, ...]:
    """How to start moeverify from here: its environment may not be activated, or it may not be installed."""
    if shutil.which("moeverify"):
        return ("moeverify",)
    script, checkout = Path(sys.executable).with_name("moeverify"), Path(__file__).parents[2]
    if script.exists():
        return (str(script),)
    return (sys.executable, str(checkout)) if (checkout / "__main__.py").exists() else ("moeverify",)
