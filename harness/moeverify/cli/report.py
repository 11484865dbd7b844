"""moeverify report"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from moeverify.errors import UsageError

Runs = Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders. Several are shown as one run.")]
Past = Annotated[
    list[Path] | None,
    typer.Option("--past", metavar="DIR", help="An earlier run, or a folder of runs. May be repeated."),
]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="By default the run's own folder, or for several a new one."),
]


def report(runs: Runs, past: Past = None, out: Out = None) -> None:
    """Write the HTML, Markdown, JUnit and CSV reports of stored runs. --past adds what changed, and trends.

    The exit status is the same as for `run`.
    """
    from moeverify.records.folder import RunFolder
    from moeverify.reports.files import write_report
    from moeverify.reports.loading import load_report
    from moeverify.reports.text import printable
    from moeverify.runner.recording import command_line, new_folder

    found = load_report(runs, past or (), command_line())
    with closing(RunFolder(out or (runs[0] if len(runs) == 1 else new_folder()))) as folder:
        if folder.holds_run and not (len(runs) == 1 and folder.path.samefile(runs[0])):
            raise UsageError(f"{folder.path} holds a run, whose own reports these would replace; give another --out")
        page = write_report(folder, found)
    if found.comparison:
        print(printable(f"Against {found.baseline}: {found.comparison.headline}"))
    print(printable(f"{found.verdict.headline}\nReport: {page}"))
    raise typer.Exit(found.verdict.exit_status)
