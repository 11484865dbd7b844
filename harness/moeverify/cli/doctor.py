"""moeverify doctor"""

import typer

from moeverify.cli import options


def doctor(kernel: options.Kernel = None, op: options.Ops = None, arch: options.Arch = None) -> None:
    """Say what this machine would run on, and check that it can. Exit status 2 if it cannot."""
    from moeverify.child.target import Conditions
    from moeverify.doctor import diagnose
    from moeverify.reports.text import printable

    healthy = True
    for is_fine, line in diagnose(kernel, op or (), Conditions(arch)):
        print(f"{'ok     ' if is_fine else 'PROBLEM'} {printable(line)}", flush=True)
        healthy &= is_fine
    raise typer.Exit(0 if healthy else 2)
