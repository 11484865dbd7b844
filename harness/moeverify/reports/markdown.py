"""report.md, which fits a CI summary."""

from collections.abc import Iterator, Sequence

from moeverify.reports.summary import Table, caveats, environment, sections, simplest_first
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
    for title, results in (("Failed shapes", run.failures), ("Cases with no verdict", run.invalid)):
        if results:
            yield f"## {title} ({len(results)})"
            for result in simplest_first(results)[:_MOST_LISTED]:
                yield f"**{result.status}**: {markdown_text(result.kernel)}"
                yield markdown_block(f"{result.case}\n{result.message}\n{result.repro or ''}".rstrip())
        if len(results) > _MOST_LISTED:
            yield f"report.html has the other {len(results) - _MOST_LISTED}."
    yield "## Environment"
    yield "\n".join(f"- {name}: {markdown_text(value)}" for name, value in environment(run))


def _table(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |"

    yield f"### {table.title}"
    yield "\n".join([line(table.columns), "|" + " --- |" * len(table.columns), *map(line, table.rows)])
    if table.explanation:
        yield markdown_text(table.explanation)
