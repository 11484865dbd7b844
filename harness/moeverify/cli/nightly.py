"""moeverify nightly"""

import secrets
import signal
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from moeverify.cli import options

History = Annotated[
    Path | None, typer.Option("--history", metavar="DIR", help="Where the nights are kept. By default reports/runs.")
]


def nightly(
    history: History = None,
    seed: Annotated[int | None, typer.Option("--seed", help="The fuzzer's. By default a fresh one.")] = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Make tonight the baseline, even if it is slower or has fewer cases.")
    ] = False,
    arch: options.Arch = None,
    simulate: options.Simulate = False,
) -> None:
    """Check, fuzz, compile and time the kernels in [tool.moeverify], and compare with the last good night.

    Exit status: 1 for a failure that is not in the ledger, or a regression; 2 if the verdict is incomplete; else 0.
    """
    from moeverify.nightly.night import run_night
    from moeverify.nightly.settings import read_settings
    from moeverify.nightly.summary import night_lines
    from moeverify.reports.text import printable

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The steps are run by this very program, which need not be the one on the PATH.
    program = [sys.executable, str(Path(sys.argv[0]).resolve())]
    settings = read_settings()
    settings = replace(settings, history=history.resolve()) if history else settings
    with chdir(settings.root):
        own = settings.conditions
        settings = replace(settings, conditions=replace(own, arch=arch or own.arch, simulate=simulate or own.simulate))
        night, report = run_night(settings, program, secrets.randbits(32) if seed is None else seed, accept)
    print("\n".join(night_lines(night)).strip())
    print(f"Report: {printable(report)}")
    raise typer.Exit(night.exit_status)
