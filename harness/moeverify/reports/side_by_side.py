"""Kernels that were given the same cases: each one's error, and whether their bits agree."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.figures import Table
from moeverify.reports.frames import frame
from moeverify.reports.report import FIGURES, figure
from moeverify.reports.summary import grouped

_EXPLANATION = (
    "A is the first kernel of a pair, and B the second. Bits are those of each case's first call. They are not "
    "compared if a kernel gave no output, or if the two owe different answers, as under different conventions."
)
_BITS = ("differ", "agree", "not compared")
_FIGURES = ("relative L2", "error / bound")
_MOST_IN_ALL_PAIRS = 3


def side_by_side(run: Run, results: Sequence[Result]) -> list[Table]:
    """A summary with a row for each pair of kernels, and a row for each case. The results are of one label."""
    by_kernel = grouped((result for result in results if result.has_verdict), lambda result: result.kernel)
    cases = {kernel: {result.case: result for result in own} for kernel, own in by_kernel.items()}
    given = (kernel.name for part in run.all_parts for _, kernel in part.all_kernels)
    names = dict.fromkeys(name for name in (*given, *sorted(cases)) if name in cases)
    pairs = [pair for rivals in grouped(names, lambda name: by_kernel[name][0].op).values() for pair in _pairs(rivals)]
    rows = [
        _row(first, cases[b][case])
        for a, b in pairs
        for case, first in cases[a].items()
        if case in cases[b] and not first.builds
    ]
    if not rows:
        return []
    table = frame(sorted(rows, key=lambda row: _BITS.index(str(row["bits"]))))
    counts = {f"bits {bits}": ("bits", lambda column, bits=bits: Counter(column)[bits]) for bits in _BITS}
    worst = {f"worst relative L2 of {side}": (f"relative L2 of {side}", "max") for side in "AB"}
    summary = table.groupby(["A", "B"], sort=False).agg(cases=("case", "size"), **counts, **worst).reset_index()
    return [Table.of("Kernels side by side", summary, _EXPLANATION), Table.of("Side by side, by case", table)]


def _pairs(kernels: list[str]) -> list[tuple[str, str]]:
    """Of many kernels, each is set beside the first alone."""
    return [(a, b) for a, b in combinations(kernels, 2) if len(kernels) <= _MOST_IN_ALL_PAIRS or a == kernels[0]]


def _row(first: Result, second: Result) -> dict[str, object]:
    bits = "not compared"
    if first.output_digest and second.output_digest and first.reference_digest == second.reference_digest:
        bits = "agree" if first.output_digest == second.output_digest else "differ"
    sides = {"A": first, "B": second}
    return {
        "case": first.case,
        **{side: result.kernel for side, result in sides.items()},
        "bits": bits,
        **{f"status of {side}": result.status.value for side, result in sides.items()},
        **{f"{title} of {side}": figure(sides[side], FIGURES[title]) for title in _FIGURES for side in sides},
    }
