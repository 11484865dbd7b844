"""One result, or one group of failures, as plain lines."""

import shlex
from collections.abc import Iterator, Sequence
from textwrap import indent

from moeverify.records.grouping import Group
from moeverify.records.result import GIVEN, Explanation, Result
from moeverify.reports.branches import telling_branches
from moeverify.reports.figures import Table
from moeverify.reports.text import counted, printable
from moeverify.reports.work import work_lines

_MOST_OTHERS = 3


def result_lines(result: Result, with_command: bool = True) -> Iterator[str]:
    yield printable(f"{result.status}: {result.kernel} on {result.case}")
    if result.message:
        yield indent(printable(result.message), "    ")
    if result.repro and with_command:
        yield f"    $ {result.repro}"


def group_heading(group: Group) -> str:
    return f"{counted(len(group.members), 'case')} of {group.smallest.kernel}: {group.title}"


def group_lines(group: Group) -> Iterator[str]:
    """The smallest member, and the others too if they are few."""
    smallest, *others = group.members
    yield from result_lines(smallest)
    if command := shrink_command(smallest):
        yield f"    $ {command}"
    if len(others) <= _MOST_OTHERS:
        yield from (f"    also $ {other.repro}" if other.repro else f"    also {other.case}" for other in others)


def group_remarks(members: Sequence[Result], results: Sequence[Result]) -> list[str]:
    """What the group shows beyond its first member, which may be too small for anything to be proved of it."""

    def facts(result: Result) -> list[str]:
        return result.explanation.facts if result.explanation else []

    clearest = max(members, key=lambda result: len(facts(result)))
    shown = [] if clearest is members[0] else [f"On {clearest.case}: {'; '.join(facts(clearest))}."]
    return [*shown, *telling_branches(members, results)]


def shrink_command(result: Result) -> str | None:
    """It takes what `repro` does."""
    if not (result.repro and result.status.is_failure):
        return None
    before, repro, after = result.repro.rpartition(f" repro {shlex.quote(result.case)}")
    return f"{before} shrink {shlex.quote(result.case)}{after}" if repro else None


def detail_lines(result: Result) -> list[str]:
    """All that is known of one result, the verdict last."""
    lines = [f"{result.arch}, {result.evidence}, with the formats of {result.formats}"]
    if result.evidence == GIVEN:
        lines = [f"judged by the bounds of {result.arch}"]
    lines += [f"input {name}: sha256 {digest}" for name, digest in result.input_hashes.items()]
    lines += [f"launched {launch}" for launch in result.launches]
    lines += work_lines(result)
    if accuracy := result.accuracy:
        lines.append(
            f"error / bound {accuracy.bound_share:.3g}, RMS / limit {accuracy.rms_share:.3g}, "
            f"bias / limit {accuracy.bias_share:.3g}, relative L2 {accuracy.relative_l2:.3g}"
        )
    lines += result.traceback.splitlines()
    lines += [*result.notes, *(explanation_lines(result.explanation) if result.explanation else ())]
    return [printable(line) for line in [*lines, *result_lines(result, with_command=False)]]


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    yield ""
    for table in explanation_tables(explanation):
        yield from table_lines(table)
        yield ""


def explanation_tables(explanation: Explanation) -> list[Table]:
    worst = [(e.place, e.expected, e.actual, e.allowed, e.bound_share) for e in explanation.worst]
    tables = [
        Table("Where", ("errors by", "where"), list(explanation.places.items())),
        Table("Worst elements", ("worst elements", "expected", "actual", "allowed", "error / bound"), worst),
    ]
    return [table for table in tables if table.rows]


def table_lines(table: Table) -> Iterator[str]:
    rows: list[Sequence[str]] = [table.columns, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    if table.explanation:
        yield table.explanation
