"""The end of a run, as plain lines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from textwrap import indent

from moeverify.outcome import Status
from moeverify.reports.summary import Table, caveats, sections, simplest_first, timings
from moeverify.reports.text import printable
from moeverify.results.result import Result
from moeverify.results.run import Run

_MOST_REMARKS = 8


def closing_lines(run: Run) -> list[str]:
    return [printable(line) for line in _closing_lines(run)]


def result_lines(result: Result) -> Iterator[str]:
    yield f"{result.status}: {result.kernel} on {result.case}"
    if result.message:
        yield indent(printable(result.message), "    ")
    if result.repro:
        yield f"    $ {result.repro}"


def detail_lines(result: Result) -> list[str]:
    """All that is known of one result, the verdict last."""
    lines = [f"{result.arch}, {result.evidence}, with the formats of {result.formats}"]
    lines += [f"input {name}: sha256 {digest}" for name, digest in result.input_hashes.items()]
    lines += [f"launched {launch}" for launch in result.launches]
    if accuracy := result.accuracy:
        lines.append(
            f"error / bound {accuracy.bound_share:.3g}, RMS / limit {accuracy.rms_share:.3g}, "
            f"bias / limit {accuracy.bias_share:.3g}, relative L2 {accuracy.relative_l2:.3g}"
        )
    return [printable(line) for line in [*lines, *result.notes, *result_lines(replace(result, repro=None))]]


def table_lines(table: Table) -> Iterator[str]:
    rows = [table.columns, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    if table.explanation:
        yield table.explanation


def _closing_lines(run: Run) -> Iterator[str]:
    for title, results in (("Failed shapes", run.failures), ("Cases with no verdict", run.invalid)):
        if results:
            yield f"\n{title} ({len(results)})"
            for result in simplest_first(results):
                yield from result_lines(result)
    if (table := timings(run.results)).rows:
        yield ""
        yield from table_lines(table)
    yield ""
    yield from caveats(run)
    skips = [f"Not judged: {r.message}" for r in run.results if r.status is Status.UNSUPPORTED]
    for remark, count in Counter([*skips, *(note for r in run.results for note in r.notes)]).most_common(_MOST_REMARKS):
        yield f"{remark} ({count} case{'s' * (count > 1)})"
    yield from run.remarks
    for section in sections(run):
        yield f"{section.title}: {section.meaning}."
    yield run.headline
