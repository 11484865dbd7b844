"""report.html: one file that needs no network."""

from base64 import b64encode
from dataclasses import asdict
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.accuracy import FIGURES, accuracy_plots, figure
from moeverify.reports.differences import night_tables, topics
from moeverify.reports.failure_groups import LEGEND, ShownGroup, shown_groups, stripes
from moeverify.reports.failures import explanation_tables, shrink_command
from moeverify.reports.figures import Table
from moeverify.reports.matrix import Matrix
from moeverify.reports.report import Report, report_of
from moeverify.reports.sections import sections
from moeverify.reports.speed import speed_figures
from moeverify.reports.summary import EVIDENCE, environment, meaning, title
from moeverify.reports.text import printable
from moeverify.reports.trends import trend_figures

_SCRIPTS = ("dom.js", "tables.js", "charts.js", "page.js")
_DETAILS = ("message", "command", "remarks", "seconds", "formats")


def html(subject: Run | Report) -> str:
    report = report_of(subject)
    templates = Environment(
        loader=PackageLoader("moeverify.reports", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": asdict}
    templates.filters["printable_rows"] = lambda rows: [list(map(printable, row)) for row in rows]
    templates.filters["printable_values"] = _printable_values
    script, lists = "".join(map(_asset, _SCRIPTS)), shown_groups(report)
    ordered = [shown for found in lists.values() for shown in found]
    return templates.get_template("report.html.jinja").render(
        report=report,
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        matrix=Matrix.of(report),
        topics=topics(report),
        lists=lists,
        numbered=list(enumerate(ordered, start=1)),
        labels=list(report.by_label),
        sections=sections(report),
        night_tables=night_tables(report.night) if report.night else [],
        results=_results(report, ordered),
        environment=environment(report.run),
        evidence=EVIDENCE,
        legend=LEGEND,
        title=title,
        meaning=meaning,
        shrink_command=shrink_command,
        explanation_tables=explanation_tables,
        stripes=stripes,
        accuracy_plots=accuracy_plots,
        speed_figures=speed_figures,
        trend_figures=trend_figures,
    )


def _asset(name: str) -> str:
    return files("moeverify.reports").joinpath("page", name).read_text(encoding="utf-8")


def _printable_values(row: dict[str, object]) -> dict[str, object]:
    """As the table of results has them."""
    return {name: printable(value) if isinstance(value, str) else value for name, value in row.items()}


def _results(report: Report, ordered: list[ShownGroup]) -> Table:
    """Every result, those in groups first."""
    numbers = {id(result): number for number, one in enumerate(ordered, start=1) for result in one.members}

    def row(result: Result) -> tuple[str, ...]:
        excuse, figures = report.excuse(result), (figure(result, name) for name in FIGURES.values())
        return (
            result.case,
            result.kernel,
            result.arch,
            result.evidence,
            result.status if result.status.is_failure and excuse is None else report.outcome(result),
            str(numbers.get(id(result), "")),
            *("" if value is None else f"{value:.3g}" for value in figures),
            result.message,
            result.repro or "",
            "\n".join([*([f"In the ledger: {excuse}"] if excuse else []), *result.notes]),
            str(result.seconds),
            result.formats,
        )

    results = sorted(report.run.results, key=lambda result: numbers.get(id(result), len(ordered) + 1))
    columns = ("case", "kernel", "arch", "evidence", "status", "group", *FIGURES, *_DETAILS)
    blank = [""] * (len(columns) - 6)
    missing = [
        (case, kernel, label.arch, label.evidence, "not run", *blank, label.formats)
        for label, lacking in report.missing.items()
        for kernel, case in lacking
    ]
    return Table("Results", columns, [*map(row, results), *missing], details=len(_DETAILS))
