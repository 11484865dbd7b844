"""How close the results came to their bounds."""

from moeverify.cases.case import EXACT_DATA
from moeverify.ops import case_type
from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.reports.figures import Table
from moeverify.reports.frames import attributes, frame
from moeverify.reports.report import FIGURES, SHARES, Report


def accuracy_table(report: Report, results: list[Result]) -> Table:
    passed = [result for result in _bounded(results) if result.status is Status.PASSED]
    title, keys, figures = "Accuracy of the cases that passed", ["op", "kernel", "data"], dict(FIGURES)
    if not passed:
        return Table(title, (), [])
    names = (*FIGURES.values(), "quantization_loss")
    rows = (
        {"op": r.op, "kernel": r.kernel, "data": report.case(r.case).data, **attributes(r.accuracy, names)}
        for r in passed
    )
    table = frame(rows, names)
    explanation = (
        "Each figure is the worst case. The bound includes the output's own rounding, so 1 is usual for a "
        "correct kernel. The RMS and the bias count only the error that this rounding cannot explain."
    )
    if table["quantization_loss"].notna().any():
        figures["quantisation loss"] = "quantization_loss"
        explanation += (
            " Relative L2 is the kernel's own error, against the reference on quantised activations. Quantisation "
            "loss is that reference's relative L2 against the one on unquantised activations, whatever the kernel."
        )
    worst = table.groupby(keys).agg(cases=("op", "size"), **{name: (of, "max") for name, of in figures.items()})
    return Table.of(title, worst.reset_index(), explanation)


def accuracy_plots(results: list[Result]) -> list[dict[str, object]]:
    """What to plot for each kernel. The page takes the points from its table of results, and so holds them once."""
    subjects = sorted({(result.op, result.kernel) for result in _bounded(results)})
    return [
        {"op": op, "kernel": kernel, "sizes": _sizes(op), "shares": list(SHARES), "exact": EXACT_DATA}
        for op, kernel in subjects
    ]


def _bounded(results: list[Result]) -> list[Result]:
    ops = {op for op in {result.op for result in results if result.accuracy} if case_type(op).has_bounds}
    return [result for result in results if result.accuracy and result.op in ops]


def _sizes(op: str) -> list[str]:
    case = case_type(op)
    return [name for name in ("T", "E", "top_k", *case.dimensions()) if name not in case.lacks]
