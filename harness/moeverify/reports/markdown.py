"""report.md, which fits a CI summary."""

from collections.abc import Iterator, Sequence

from moeverify.reports.failures import group_heading, group_lines
from moeverify.reports.summary import caveats, environment, failure_lists, sections
from moeverify.reports.table import Table
from moeverify.reports.text import markdown_block, markdown_text
from moeverify.results.run import Run

_MOST_LISTED = 50


def markdown(run: Run) -> str:
    return "\n\n".join(_blocks(run)) + "\n"


def _blocks(run: Run) -> Iterator[str]:
    yield f"# moeverify: {markdown_text(run.headline)}"
    if remarks := [*caveats(run), *run.remarks]:
        yield "\n".join(f"- {markdown_text(remark)}" for remark in remarks)
    for section in sections(run):
        yield f"## {markdown_text(section.title)}\n\nThese cases {section.meaning}."
        for table in section.tables:
            yield from _table(table)
    for title, groups in failure_lists(run).items():
        yield f"## {title}"
        for group in groups[:_MOST_LISTED]:
            yield f"**{markdown_text(group_heading(group))}**"
            yield markdown_block("\n".join(group_lines(group)))
        if len(groups) > _MOST_LISTED:
            yield f"report.html has the other {len(groups) - _MOST_LISTED} groups."
    yield "## Environment"
    yield "\n".join(f"- {name}: {markdown_text(value)}" for name, value in environment(run))


def _table(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |"

    yield f"### {table.title}"
    yield "\n".join([line(table.columns), "|" + " --- |" * len(table.columns), *map(line, table.rows)])
    if table.explanation:
        yield markdown_text(table.explanation)
