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

    def __str__(self) -> str:
        formats = f" with the formats of {self.label.formats}" if self.label.formats != self.label.arch else ""
        counts = (f"{count} {outcome}" for outcome, count in self.tally.items())
        return f"{self.label.evidence}{formats}: {', '.join([*counts, *self.flags])}"


@dataclass(frozen=True)
class Matrix:
    # For each, the device that ran its cases, or that none did.
    architectures: dict[str, str]
    # By op and kernel, and then by architecture.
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
                entry = CellEvidence(label, report.tally(own, len(missing.get(key, ()))), list(flag_counts(own)))
                rows.setdefault(key, {arch: [] for arch in architectures})[label.arch].append(entry)
        return Matrix(architectures, dict(sorted(rows.items())))

    def table(self) -> Table:
        rows = [
            (*key, *("; ".join(map(str, entries)) or "not checked" for entries in cells.values()))
            for key, cells in self.rows.items()
        ]
        return Table("Evidence", ("op", "kernel", *self.architectures), rows)


def _devices(report: Report, arch: str) -> str:
    labels = [label for label in report.by_label if (label.arch, label.evidence) == (arch, "device")]
    gpus = (gpu for label in labels for part in report.run.parts_under(label) for gpu in part.machine.gpus)
    return ", ".join(sorted({gpu.name for gpu in gpus if gpu.arch == arch})) if labels else "nothing ran on a device"
