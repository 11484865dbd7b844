"""report.md, which fits a CI summary."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from moeverify.records.grouping import Group
from moeverify.records.run import Run
from moeverify.reports.coverage import coverage_table
from moeverify.reports.differences import night_tables, topics
from moeverify.reports.failure_groups import ShownGroup, shown_groups
from moeverify.reports.failures import group_lines
from moeverify.reports.figures import Table
from moeverify.reports.matrix import Matrix
from moeverify.reports.report import Report, report_of
from moeverify.reports.sections import sections
from moeverify.reports.summary import EVIDENCE, environment, meaning, title
from moeverify.reports.text import clipped, markdown_block, markdown_text

# GitHub drops a summary of more than 1 MiB whole, and the step may have more to say.
_MOST_BYTES = 900_000
_MOST_LISTED = 50
_MOST_ROWS = 40
_LONGEST_TEXT = 2000


def markdown(subject: Run | Report) -> str:
    kept, size = [], 0
    for block in _blocks(report_of(subject)):
        size += len(block.encode()) + 2
        if size > _MOST_BYTES:
            kept.append("This is all that fits a CI summary. report.html has the rest.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    """The gravest first, since the end may be cut."""
    yield f"# moeverify: {_text(report.verdict.headline)}"
    if report.comparison:
        yield f"Against {_text(report.baseline or '')}: {_text(report.comparison.headline)}."
    lists = shown_groups(report)
    lead = next((shown for found in lists.values() for shown in found if shown.excuse is None), None)
    if lead:
        yield from _shown(lead)
    present = dict.fromkeys(label.evidence for label in report.by_label if label.evidence in EVIDENCE)
    legend = " ".join(f"{evidence.capitalize()}: the cases {EVIDENCE[evidence]}." for evidence in present)
    yield from _table(replace(Matrix.of(report).table(), explanation=legend), "##")
    yield from _list(report.remarks)
    for heading, found in lists.items():
        yield f"## {heading}"
        for shown in found[:_MOST_LISTED]:
            yield from ["The first is at the top."] if shown is lead else _shown(shown)
        if len(found) > _MOST_LISTED:
            yield f"report.html has the other {len(found) - _MOST_LISTED} groups."
    changes, remarks = topics(report), report.comparison.remarks if report.comparison else []
    if changes or remarks:
        yield "## What changed"
        yield from _list(remarks)
        yield from _tables(topic.table for topic in changes)
    for section in sections(report):
        yield f"## {_text(title(section.label))}\n\nThese cases {meaning(section.label)}."
        yield from _tables([section.accuracy, *section.side_by_side, section.timings])
        yield from _tables([*section.resources, coverage_table(section.coverages)])
        yield from _tables([section.untested, *section.branches, section.remarks, section.history])
    if report.night:
        yield "## The night"
        yield from _tables(night_tables(report.night))
    yield from _table(environment(report.run), "##")


def _shown(shown: ShownGroup) -> Iterator[str]:
    yield f"**{_text(shown.heading)}**" + (f" ({_text(', '.join(shown.tags))})" if shown.tags else "")
    places = ", ".join(f"{len(members)} on {label}" for label, members in shown.by_label.items())
    conditions = f" It fails this way only when {' and '.join(shown.conditions)}." if shown.conditions else ""
    yield _text(f"{places}.{conditions}" + (f" In the ledger: {shown.excuse}" if shown.excuse else ""))
    yield from map(_text, shown.remarks)
    lead = replace(shown.lead, message=clipped(shown.lead.message, _LONGEST_TEXT))
    others = [member for member in shown.members if member != shown.lead]
    yield markdown_block("\n".join(group_lines(Group(None, shown.title, [lead, *others]))))


def _list(lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield "\n".join(f"- {_text(line)}" for line in lines)


def _tables(tables: Iterable[Table]) -> Iterator[str]:
    for table in tables:
        yield from _table(table, "###")


def _table(table: Table, level: str) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_text, cells[: table.shown]))} |"

    if not table.rows:
        return
    yield f"{level} {table.title}"
    yield "\n".join([line(table.columns), "|" + " --- |" * table.shown, *map(line, table.rows[:_MOST_ROWS])])
    if len(table.rows) > _MOST_ROWS:
        yield f"report.html has the other {len(table.rows) - _MOST_ROWS} rows."
    if table.explanation:
        yield _text(table.explanation)


def _text(text: str) -> str:
    return markdown_text(clipped(text, _LONGEST_TEXT))
