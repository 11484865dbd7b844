"""The tables that every form of the report shows."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.reports.table import Table
from moeverify.reports.text import counted
from moeverify.reports.timings import timings
from moeverify.results.grouping import Group, groups_of
from moeverify.results.result import Result
from moeverify.results.run import Run

_EVIDENCE = {
    "device": "ran on this hardware",
    "interpreted": "ran on a CPU with this architecture's number formats, not on a GPU",
    "emulated": "ran on an emulator, by the user's word",
}

Key = TypeVar("Key", str, tuple[str, ...])


@dataclass(frozen=True)
class Section:
    """One architecture, under one kind of evidence."""

    title: str
    meaning: str
    tables: list[Table]


def sections(run: Run) -> list[Section]:
    found = []
    for (arch, formats, evidence), results in _grouped(run.results, lambda r: (r.arch, r.formats, r.evidence)):
        title = f"{arch}, {evidence}" + (f", with the formats of {formats}" if formats != arch else "")
        tables = [_statuses(results), _accuracy(results), timings(results), _remarks(results)]
        found.append(Section(title, _EVIDENCE.get(evidence, ""), [table for table in tables if table.rows]))
    return found


def caveats(run: Run) -> list[str]:
    return [f"{kernel.name}: {caveat}" for op, kernel in run.kernels.items() for caveat in kernel.caveats(op)]


def failure_lists(run: Run) -> dict[str, list[Group]]:
    """By their headings."""
    lists = (("Failed shapes", run.failures), ("Cases with no verdict", run.invalid))
    grouped = ((title, len(results), groups_of(results)) for title, results in lists if results)
    return {f"{title} ({count}), in {counted(len(groups), 'group')}": groups for title, count, groups in grouped}


def environment(run: Run) -> list[tuple[str, str]]:
    gpus = Counter(f"{gpu.name} ({gpu.arch}, {gpu.compute_units} CUs)" for gpu in run.machine.gpus)
    return [
        ("command", run.command),
        ("started", run.started),
        ("commit", run.commit or "none"),
        (
            "hardware",
            ", ".join([*(f"{n} x {gpu}" for gpu, n in gpus.items()), f"{run.machine.cores} CPU cores"]),
        ),
        (
            "versions",
            ", ".join(f"{name} {version}" for name, version in run.machine.versions.items() if version),
        ),
    ]


def _statuses(results: list[Result]) -> Table:
    seen = [status for status in Status if status is Status.PASSED or any(r.status is status for r in results)]
    rows = [
        (*key, *(str(sum(result.status is status for result in group)) for status in seen))
        for key, group in _grouped(results, lambda r: (r.op, r.kernel))
    ]
    return Table("Results", ("op", "kernel", *seen), rows)


def _accuracy(results: list[Result]) -> Table:
    passed = [result for result in results if result.status is Status.PASSED and result.accuracy]
    figures = {
        "error / bound": "bound_share",
        "RMS / limit": "rms_share",
        "bias / limit": "bias_share",
        "relative L2": "relative_l2",
    }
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
    bounded = [result for result in passed if parse_case(result.case).has_bounds]
    rows = [
        (*key, str(len(group)), *(_worst(group, name) for name in figures.values()))
        for key, group in _grouped(bounded, lambda r: (r.op, parse_case(r.case).data))
    ]
    return Table("Accuracy of the cases that passed", ("op", "data", "cases", *figures), rows, explanation)


def _worst(results: list[Result], figure: str) -> str:
    values = [value for result in results if (value := getattr(result.accuracy, figure)) is not None]
    return f"{max(values):.3g}" if values else "-"


def _remarks(results: list[Result]) -> Table:
    remarks = Counter(
        (result.kernel, remark)
        for result in results
        for remark in [
            *result.notes,
            *[f"Not judged: {result.message}"] * (result.status is Status.UNSUPPORTED),
        ]
    )
    return Table(
        "Skips and remarks",
        ("kernel", "remark", "cases"),
        [(*key, str(n)) for key, n in remarks.most_common()],
    )


def _grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> list[tuple[Key, list[Result]]]:
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return sorted(groups.items(), key=lambda item: item[0])
