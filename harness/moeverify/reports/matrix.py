"""The matrix of op by architecture, with each cell's evidence."""

from dataclasses import dataclass

from moeverify.architectures import ARCHITECTURES
from moeverify.ops import op_of
from moeverify.records.part import Label
from moeverify.reports.figures import Table
from moeverify.reports.report import Report
from moeverify.reports.resources import flag_counts
from moeverify.reports.summary import grouped


@dataclass(frozen=True)
class CellEvidence:
    """One kind of evidence, in one cell."""

    label: Label
    tally: dict[str, int]
    # Of its builds.
    flags: list[str]
    has_launches: bool
    # The columns' values that pick its rows from the table of results.
    filters: dict[str, str]

    def __str__(self) -> str:
        formats = f" with the formats of {self.label.formats}" if self.label.formats != self.label.arch else ""
        counts = (f"{count} {outcome}" for outcome, count in self.tally.items())
        return f"{self.label.evidence}{formats}: {', '.join([*counts, *self.flags])}"


@dataclass(frozen=True)
class Matrix:
    # For each, the device that ran its cases, or that none did.
    architectures: dict[str, str]
    # By op and kernel, those that failed first, and then by architecture.
    rows: dict[tuple[str, str], dict[str, list[CellEvidence]]]

    @staticmethod
    def of(report: Report) -> "Matrix":
        """Every known architecture has a column, so that what was not checked is seen."""
        names = [*ARCHITECTURES, *(label.arch for label in report.by_label)]
        architectures = {arch: _devices(report, arch) for arch in names}
        rows: dict[tuple[str, str], dict[str, list[CellEvidence]]] = {}
        for label, results in report.by_label.items():
            done = grouped(results, lambda result: (result.op, result.kernel))
            missing = grouped(report.missing.get(label, ()), lambda pair: (op_of(pair[1]), pair[0]))
            for key in done | missing:
                own = done.get(key, [])
                tally, is_built = report.tally(own, len(missing.get(key, ()))), any(result.builds for result in own)
                filters = {"op": key[0], "kernel": key[1], **label_filters(report, label)}
                entry = CellEvidence(label, tally, list(flag_counts(own)), is_built, filters)
                rows.setdefault(key, {arch: [] for arch in architectures})[label.arch].append(entry)
        failing = {(result.op, result.kernel) for result in report.run.failures if report.excuse(result) is None}
        return Matrix(
            architectures, {key: rows[key] for key in sorted(rows, key=lambda key: (key not in failing, key))}
        )

    def table(self) -> Table:
        rows = [
            (*key, *("; ".join(map(str, entries)) or "not checked" for entries in cells.values()))
            for key, cells in self.rows.items()
        ]
        return Table("Evidence", ("op", "kernel", *self.architectures), rows)


def label_filters(report: Report, label: Label) -> dict[str, str]:
    """The formats are named only where the architecture and the evidence leave a choice."""
    alike = [other for other in report.by_label if (other.arch, other.evidence) == (label.arch, label.evidence)]
    return label._asdict() if len(alike) > 1 else {"arch": label.arch, "evidence": label.evidence}


def _devices(report: Report, arch: str) -> str:
    labels = [label for label in report.by_label if (label.arch, label.evidence) == (arch, "device")]
    gpus = (gpu for label in labels for part in report.run.parts_under(label) for gpu in part.machine.gpus)
    return ", ".join(sorted({gpu.name for gpu in gpus if gpu.arch == arch})) if labels else "nothing ran on a device"
