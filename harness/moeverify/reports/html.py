"""report.html: one file that needs no network."""

import re
from base64 import b64encode
from dataclasses import asdict
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from moeverify.ops import case_type
from moeverify.outcome import NOT_RUN, Status
from moeverify.records.part import Label
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.accuracy import accuracy_plots
from moeverify.reports.differences import night_tables, topics
from moeverify.reports.failure_groups import LEGEND, ShownGroup, shown_groups, stripes
from moeverify.reports.failures import explanation_tables, shrink_command
from moeverify.reports.figures import Table
from moeverify.reports.matrix import Matrix, label_filters
from moeverify.reports.report import FIGURES, Report, figure, report_of
from moeverify.reports.sections import sections
from moeverify.reports.speed import slowest, speed_figures
from moeverify.reports.summary import EVIDENCE, environment, meaning, title
from moeverify.reports.text import printable
from moeverify.reports.trends import trend_figures

_SCRIPTS = ("dom.js", "filters.js", "tables.js", "charts.js", "page.js")
_DETAILS = ("message", "command", "remarks", "cause", "op", "operands", "seconds", "formats")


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
        default_fields=_default_fields(report),
        failures=[status for status in Status if status.is_failure],
        evidence=EVIDENCE,
        legend=LEGEND,
        label_filters=label_filters,
        table_id=_table_id,
        title=title,
        meaning=meaning,
        shrink_command=shrink_command,
        explanation_tables=explanation_tables,
        stripes=stripes,
        accuracy_plots=accuracy_plots,
        slowest=slowest,
        speed_figures=speed_figures,
        trend_figures=trend_figures,
    )


def _asset(name: str) -> str:
    return files("moeverify.reports").joinpath("page", name).read_text(encoding="utf-8")


def _table_id(within: str, title: str) -> str:
    """Addresses hold it, so it has no dot, and leaves out what the title says after a comma."""
    return "-".join([within, *re.findall(r"\w+", title.partition(",")[0].lower())])


def _printable_values(row: dict[str, object]) -> dict[str, object]:
    """As the table of results has them."""
    return {name: printable(value) if isinstance(value, str) else value for name, value in row.items()}


def _default_fields(report: Report) -> dict[str, dict[str, str]]:
    """By op. An id leaves these out, and a filter must find them all the same."""
    kinds = {op: case_type(op) for op in sorted({*report.run.kernels, *(result.op for result in report.run.results)})}
    return {
        op: {
            name: domain.format(getattr(kind, name))
            for name, domain in kind.domains().items()
            if name not in kind.lacks
        }
        for op, kind in kinds.items()
    }


def _results(report: Report, ordered: list[ShownGroup]) -> Table:
    """Every result: the regressions first, and then the other members of groups."""
    numbers = {id(result): number for number, one in enumerate(ordered, start=1) for result in one.members}

    def of_case(case_id: str, kernel: str, label: Label) -> dict[str, str]:
        case = report.case(case_id)
        return {
            "case": case_id,
            "kernel": kernel,
            **label._asdict(),
            "op": case.op,
            "operands": " x ".join(case.formats),
        }

    def of_result(result: Result) -> dict[str, str]:
        excuse, figures = report.excuse(result), {title: figure(result, name) for title, name in FIGURES.items()}
        return {
            **of_case(result.case, result.kernel, result.label),
            "status": result.status if result.status.is_failure and excuse is None else report.outcome(result),
            "before": report.earlier_status(result),
            "group": str(numbers.get(id(result), "")),
            **{title: f"{value:.3g}" for title, value in figures.items() if value is not None},
            "message": result.message,
            "command": result.repro or "",
            "remarks": "\n".join([*([f"In the ledger: {excuse}"] if excuse else []), *result.notes]),
            "cause": result.cause or "",
            "seconds": str(result.seconds),
        }

    def place(result: Result) -> tuple[bool, int]:
        has_regressed = result.status.is_failure and report.earlier_status(result) == Status.PASSED
        return not has_regressed, numbers.get(id(result), len(ordered) + 1)

    rows = list(map(of_result, sorted(report.run.results, key=place)))
    for label, lacking in report.missing.items():
        rows += [of_case(case, kernel, label) | {"status": NOT_RUN} for kernel, case in lacking]
    statuses = ("status", "before") if report.comparison else ("status",)
    columns = ("case", "kernel", "arch", "evidence", *statuses, "group", *FIGURES, *_DETAILS)
    return Table("Results", columns, [[row.get(name, "") for name in columns] for row in rows], details=len(_DETAILS))
