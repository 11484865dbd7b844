"""What `tune` does once it has its contests."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from typing import NoReturn

import typer

from moeverify.cli.progress import progress
from moeverify.reports.spreadsheet import csv_text
from moeverify.reports.text import printable
from moeverify.tuning import summary
from moeverify.tuning.tuner import Tuner
from moeverify_kernels.tuned import TABLE_VARIABLE


def conduct_tuning(tuner: Tuner, workers: int | None, remarks: Sequence[str]) -> NoReturn:
    """However the search ends, what it found is stored and printed."""
    folder = tuner.journal.folder
    with closing(tuner):
        try:
            with progress(None, "steps") as advance:
                tuner.search(workers, advance)
        finally:
            standings = tuner.standings()
            places = [f"Every candidate: {folder.path / 'candidates.csv'}"]
            if tuner.table.path.exists():
                places.append(
                    f"To use the table: export {TABLE_VARIABLE}={shlex.quote(str(tuner.table.path.absolute()))}"
                )
            print(
                "\n".join([*map(printable, [*remarks, *places]), "", *summary.closing_lines(standings, tuner.written)])
            )
            folder.write("candidates.csv", csv_text(summary.candidate_rows(standings)))
    raise typer.Exit(summary.exit_status(standings))
