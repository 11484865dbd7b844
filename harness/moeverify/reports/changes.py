"""A comparison, as plain lines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from moeverify.records.comparison import Comparison, Difference, TimeChange
from moeverify.records.grouping import groups_of
from moeverify.records.rounds import Change
from moeverify.reports.failures import group_heading, group_lines, table_lines
from moeverify.reports.figures import Table
from moeverify.reports.text import printable

_MOST_ROWS = 20


def comparison_lines(comparison: Comparison) -> list[str]:
    """The verdict last."""
    lines = [*_failure_lines(comparison), *change_lines(comparison), "", comparison.headline]
    return [printable(line) for line in lines]


def change_lines(comparison: Comparison) -> Iterator[str]:
    """All but the failures."""
    environment = [(name, *values) for name, values in comparison.environment.items()]
    tables = (
        _differences("Passed before, and now unsupported", comparison.now_unsupported),
        _times("Slower", comparison.slower),
        _differences("More work in the simulator", comparison.more_work),
        _differences("Fixed", comparison.fixes),
        _differences("No longer run", comparison.no_longer_run),
        _times("Faster", [timing for timing in reversed(comparison.timings) if timing.change is Change.FASTER]),
        _times("Undecided", [timing for timing in comparison.timings if timing.change is Change.UNDECIDED]),
        _differences("Accuracy drift within the bound", comparison.drifts),
        _differences("Resource changes", comparison.resources),
        _differences("Changed counts", comparison.work_changes),
        Table("Environment", ("what", "before", "after"), environment),
    )
    for table in tables:
        yield from titled_lines(table)
    if comparison.remarks:
        yield from ("", *comparison.remarks)


def titled_lines(table: Table) -> Iterator[str]:
    if table.rows:
        yield f"\n{table.title} ({len(table.rows)})"
        yield from table_lines(replace(table, rows=table.rows[:_MOST_ROWS]))
    if len(table.rows) > _MOST_ROWS:
        yield f"and {len(table.rows) - _MOST_ROWS} more"


def _failure_lines(comparison: Comparison) -> Iterator[str]:
    for title, results in (*comparison.new_failures_by_kind.items(), ("still failing", comparison.persisting)):
        if results:
            yield f"\n{title.capitalize()} ({len(results)})"
        for group in groups_of(results):
            yield f"\n{group_heading(group)}"
            earlier = Counter(map(comparison.earlier_status, group.members))
            yield f"In the earlier run: {', '.join(f'{count} {status}' for status, count in earlier.items())}"
            yield from group_lines(group)


def _differences(title: str, differences: Sequence[Difference]) -> Table:
    rows = [(d.case, d.kernel, f"{d.arch}, {d.evidence}", d.what, d.before, d.after) for d in differences]
    return Table(title, ("case", "kernel", "on", "what", "before", "after"), rows)


def _times(title: str, timings: Sequence[TimeChange]) -> Table:
    rows = [(t.case, t.kernel, t.arch, f"{t.before:.1f}", f"{t.after:.1f}", f"{t.ratio - 1:+.1%}") for t in timings]
    return Table(title, ("case", "kernel", "on", "before, us", "after, us", "change"), rows)
