"""moeverify compare"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer


def compare(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="The earlier run's folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later run's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print every row, as JSON.")] = False,
) -> None:
    """List what changed between two runs: failures, accuracy, times, resources and the environment.

    The exit status is 1 if there is a new failure, or a case is now unsupported or slower. Otherwise it is 2 if the
    verdict is incomplete, and else 0.
    """
    from moeverify.compare.changes import compared
    from moeverify.records.folder import load_run
    from moeverify.reports.changes import comparison_lines

    comparison = compared(load_run(base), load_run(new))
    print(json.dumps(asdict(comparison), indent=1) if as_json else "\n".join(comparison_lines(comparison)).strip())
    raise typer.Exit(comparison.exit_status)
