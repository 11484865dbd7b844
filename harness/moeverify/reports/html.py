"""report.html: one file that needs no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from moeverify.reports.summary import caveats, environment, sections, simplest_first
from moeverify.reports.text import printable
from moeverify.results.run import Run


def html(run: Run) -> str:
    templates = Environment(
        loader=PackageLoader("moeverify.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html.jinja").render(
        run=run,
        remarks=[*caveats(run), *run.remarks],
        sections=sections(run),
        lists={
            "Failed shapes": simplest_first(run.failures),
            "Cases with no verdict": simplest_first(run.invalid),
        },
        environment=environment(run),
    )
