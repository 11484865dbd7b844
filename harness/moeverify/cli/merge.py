"""moeverify merge"""

from pathlib import Path
from typing import Annotated

import typer


def merge(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder of the merged run.")],
) -> None:
    """Combine shards, architectures and compiled results in one run.

    The exit status is the same as for `run`. A missing or doubled shard leaves the verdict incomplete.
    """
    from moeverify.reports.terminal import closing_lines
    from moeverify.reports.text import printable
    from moeverify.runner.recording import merge_into

    run = merge_into(out, runs)
    print("\n".join(closing_lines(run)).strip())
    print(f"Report: {printable(out / 'report.html')}")
    raise typer.Exit(run.exit_status)
