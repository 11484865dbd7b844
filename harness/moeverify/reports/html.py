"""report.html: one file that needs no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from moeverify.reports.failures import explanation_tables, group_heading, shrink_command
from moeverify.reports.heat_map import LEGEND, stripes
from moeverify.reports.summary import caveats, environment, failure_lists, sections
from moeverify.reports.text import printable
from moeverify.results.run import Run


def html(run: Run) -> str:
    templates = Environment(
        loader=PackageLoader("moeverify.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html.jinja").render(
        run=run,
        remarks=[*caveats(run), *run.remarks],
        sections=sections(run),
        lists=failure_lists(run),
        heading=group_heading,
        shrink_command=shrink_command,
        explanation_tables=explanation_tables,
        stripes=stripes,
        legend=LEGEND,
        environment=environment(run),
    )
