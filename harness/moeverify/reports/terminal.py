"""The end of a run, as plain lines."""

from collections import Counter
from collections.abc import Iterator

from moeverify.outcome import Status
from moeverify.records.run import Run
from moeverify.reports.branches import branch_lines
from moeverify.reports.failures import group_heading, group_lines, group_remarks, table_lines
from moeverify.reports.resources import resource_tables
from moeverify.reports.side_by_side import side_by_side
from moeverify.reports.speed import timings
from moeverify.reports.summary import caveats, failure_lists, grouped, labels, meaning, title
from moeverify.reports.text import counted, printable
from moeverify.reports.work import work_tables

_MOST_REMARKS = 8


def closing_lines(run: Run) -> list[str]:
    return [printable(line) for line in _closing_lines(run)]


def _closing_lines(run: Run) -> Iterator[str]:
    for heading, groups in failure_lists(run).items():
        yield f"\n{heading}"
        for group in groups:
            yield f"\n{group_heading(group)}"
            yield from group_lines(group)
            yield from (f"    {line}" for line in group_remarks(group.members, run.results))
    if (table := timings(run.results)).rows:
        yield ""
        yield from table_lines(table)
    for label, results in grouped((result for result in run.results if result.builds), lambda r: r.label).items():
        yield f"\n{title(label)}"
        yield from table_lines(resource_tables(results)[0])
    for label, results in grouped((result for result in run.results if result.work), lambda r: r.label).items():
        if (table := work_tables(results)[0]).rows:
            yield f"\n{title(label)}"
            yield from table_lines(table)
    for label, results in grouped(run.results, lambda result: result.label).items():
        for summary in side_by_side(run, results)[:1]:
            yield f"\n{summary.title}, on {label}"
            yield from table_lines(summary)
    yield ""
    built_in = {kernel.name: kernel.is_built_in for part in run.all_parts for kernel in part.kernels.values()}
    yield from branch_lines([result for result in run.results if not built_in.get(result.kernel)])
    yield from caveats(run)
    skips = [f"Not judged: {r.message}" for r in run.results if r.status is Status.UNSUPPORTED]
    for remarks in (skips, [note for result in run.results for note in result.notes]):
        yield from (f"{text} ({counted(count, 'case')})" for text, count in Counter(remarks).most_common(_MOST_REMARKS))
    if waiting := sum(result.lacked_gpu for result in run.results):
        yield f"Skipped because they need a GPU: {counted(waiting, 'case')}."
    yield from run.remarks
    if built_in and all(built_in.values()) and not any(run.rivals.values()):
        yield f"Built into moeverify: {', '.join(built_in)}. Name a kernel of your own with --kernel."
    for label in labels(run):
        yield f"{title(label)}: {meaning(label)}."
    yield run.headline
