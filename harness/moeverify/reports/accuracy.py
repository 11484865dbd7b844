"""How close the results came to their bounds."""

import math

from moeverify.cases.case import EXACT_DATA
from moeverify.ops import case_type
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.reports.figures import Table
from moeverify.reports.report import Report
from moeverify.reports.summary import grouped

SHARES = {"error / bound": "bound_share", "RMS / limit": "rms_share", "bias / limit": "bias_share"}
FIGURES = {**SHARES, "relative L2": "relative_l2"}


def accuracy_table(report: Report, results: list[Result]) -> Table:
    passed = [result for result in _bounded(results) if result.status is Status.PASSED]
    figures = dict(FIGURES)
    explanation = (
        "Each figure is the worst case. The bound includes the output's own rounding, so 1 is usual for a "
        "correct kernel. The RMS and the bias count only the error that this rounding cannot explain."
    )
    if _worst(passed, "quantization_loss") != "-":
        figures["quantisation loss"] = "quantization_loss"
        explanation += (
            " Relative L2 is the kernel's own error, against the reference on quantised activations. Quantisation "
            "loss is that reference's relative L2 against the one on unquantised activations, whatever the kernel."
        )
    groups = grouped(passed, lambda result: (result.op, result.kernel, report.case(result.case).data))
    rows = [
        (*key, str(len(group)), *(_worst(group, name) for name in figures.values()))
        for key, group in sorted(groups.items())
    ]
    return Table("Accuracy of the cases that passed", ("op", "kernel", "data", "cases", *figures), rows, explanation)


def accuracy_plots(results: list[Result]) -> list[dict[str, object]]:
    """What to plot for each kernel. The page takes the points from its table of results, and so holds them once."""
    subjects = sorted({(result.op, result.kernel) for result in _bounded(results)})
    return [
        {"op": op, "kernel": kernel, "sizes": _sizes(op), "shares": list(SHARES), "exact": EXACT_DATA}
        for op, kernel in subjects
    ]


def figure(result: Result, name: str) -> float | None:
    """The stored figures are of the finite elements, so an output of NaNs has a stored error of 0."""
    if result.explanation and any("n" in row for row in result.explanation.heat_map.cells):
        return math.inf
    return getattr(result.accuracy, name) if result.accuracy else None


def _bounded(results: list[Result]) -> list[Result]:
    ops = {op for op in {result.op for result in results if result.accuracy} if case_type(op).has_bounds}
    return [result for result in results if result.accuracy and result.op in ops]


def _sizes(op: str) -> list[str]:
    case = case_type(op)
    return [name for name in ("T", "E", "top_k", *case.dimensions()) if name not in case.lacks]


def _worst(results: list[Result], name: str) -> str:
    values = [value for result in results if (value := getattr(result.accuracy, name)) is not None]
    return f"{max(values):.3g}" if values else "-"
