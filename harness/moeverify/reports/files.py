"""The report files of a run folder."""

from pathlib import Path

from moeverify.records.folder import RunFolder
from moeverify.records.run import Run
from moeverify.reports.csv_files import builds_csv, results_csv, work_csv
from moeverify.reports.html import html
from moeverify.reports.junit import junit
from moeverify.reports.markdown import markdown
from moeverify.reports.report import Report


def write_reports(folder: RunFolder, run: Run) -> Path:
    """Of the run and whatever else its folder holds. Returns the path of the one for people."""
    if not (folder.path / "night.json").exists():
        return write_report(folder, Report(run))
    from moeverify.records.night import load_night  # It brings in scipy, which a plain run should not wait for.

    return write_report(folder, Report.of(run, load_night(folder.path)))


def write_report(folder: RunFolder, report: Report) -> Path:
    forms = {"report.html": html, "report.md": markdown, "junit.xml": junit, "results.csv": results_csv}
    if any(result.builds for result in report.run.results):
        forms["builds.csv"] = builds_csv
    if any(result.work for result in report.run.results):
        forms["work.csv"] = work_csv
    for name, render in forms.items():
        folder.write(name, render(report))
    return folder.path / "report.html"
