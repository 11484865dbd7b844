"""moeverify configs"""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

Files = Annotated[list[Path], typer.Argument(metavar="FILE", help="aiter's tuned or untuned fused-MoE CSV tables.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the rows as a JSON list, and the findings to stderr.")]


def configs(files: Files, as_json: AsJson = False) -> None:
    """Check aiter's tables of kernels. Exit status 1 if a row would launch wrongly."""
    from moeverify.aiter.contents import contents_of, counted, totals
    from moeverify.aiter.findings import check_rows
    from moeverify.aiter.rows import read_rows
    from moeverify.reports.text import printable

    tables = {path: read_rows(path) for path in files}
    rows = [row for table in tables.values() for row in table]
    findings = check_rows(rows)
    errors = sum(finding.is_error for finding in findings)
    lines = [
        *(line for path, table in tables.items() for line in contents_of(path, table)),
        *findings,
        f"{totals(rows)}: {counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}",
    ]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # For `| head`.
    if as_json:
        print(json.dumps([row.values for row in rows], indent=1))
    (sys.stderr if as_json else sys.stdout).writelines(f"{printable(line)}\n" for line in lines)
    raise typer.Exit(1 if errors else 0)
