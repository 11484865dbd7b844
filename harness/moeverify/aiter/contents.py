"""What a table holds: its rows by Opus plan, by other kernel family and by other quantisation."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from moeverify.aiter.columns import KERNELS, QUANTISATION
from moeverify.aiter.rows import Row


def contents_of(path: Path, rows: Sequence[Row]) -> Iterator[str]:
    yield f"{path}: {totals(rows)}"
    lines_by_kind = defaultdict(list)
    for row in rows:
        for kind in _kinds(row):
            lines_by_kind[kind].append(row.line)
    for (_, label), lines in sorted(lines_by_kind.items()):
        yield f"  {label}: {counted(len(lines), 'row')} (line{'s' if len(lines) > 1 else ''} {_ranges(lines)})"


def totals(rows: Sequence[Row]) -> str:
    first, second = (sum(row.names_opus(column) for row in rows) for column in KERNELS)
    return f"{counted(len(rows), 'row')}, {first} with an Opus stage 1 and {second} with an Opus stage 2"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count != 1 else ''}"


def _kinds(row: Row) -> Iterator[tuple[int, str]]:
    """(rank in the listing, label)."""
    for stage, column, plan in zip((1, 2), KERNELS, (row.stage1_plan, row.stage2_plan), strict=True):
        if plan:
            yield 0, f"stage {stage}, kernel {plan.kernel_id}, {plan.name}"
        elif row.text(column) and not row.names_opus(column):
            yield 1, f"stage {stage}, other family, {_family(row.text(column))}"
    if not row.is_a8w4:
        types = " ".join(row.text(name).rpartition(".")[2] or "?" for name in QUANTISATION if name in row.values)
        yield 2, f"other quantisation, {types}{' without a gate' if row.integer('use_g1u1') == 0 else ''}"
    if row.is_fallback:
        yield 3, "tagged flydsl_fallback, never launched"


def _family(kernel: str) -> str:
    if kernel.lower().startswith("_zn"):  # The mangled symbol of a code object.
        return "assembly"
    return re.split(r"[_\W]", kernel.lower().removeprefix("moe_"))[0] or kernel


def _ranges(lines: list[int]) -> str:
    runs = ([line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
