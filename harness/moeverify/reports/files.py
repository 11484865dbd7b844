"""The report files of a run folder."""

from pathlib import Path

from moeverify.reports.html import html
from moeverify.reports.junit import junit
from moeverify.reports.markdown import markdown
from moeverify.results.folder import RunFolder
from moeverify.results.run import Run


def write_reports(folder: RunFolder, run: Run) -> Path:
    """Of the run and whatever else its folder holds. Returns the path of the one for people."""
    for name, render in (("report.html", html), ("report.md", markdown), ("junit.xml", junit)):
        folder.write(name, render(run))
    return folder.path / "report.html"
