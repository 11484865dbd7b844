"""Which values of each field got a verdict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from moeverify.cases.case import SORTED_FIELDS, Case
from moeverify.cases.domains import Choice, Size
from moeverify.ops import case_type
from moeverify.outcome import Status
from moeverify.product import OWN_FORMAT
from moeverify.reports.report import Report
from moeverify.reports.summary import grouped
from moeverify.reports.table import Table
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.part import Label
from moeverify.results.result import Result

_NOT_CHOSEN = "no case of this run has it"


@dataclass(frozen=True)
class Value:
    text: str
    passed: int
    failed: int
    # Why it went untested, if it did.
    gap: str


@dataclass(frozen=True)
class Coverage:
    op: str
    kernel: str
    # The least and the greatest that got a verdict.
    sizes: dict[str, tuple[int, int]]
    fields: dict[str, list[Value]]

    @property
    def values(self) -> list[Value]:
        return [value for values in self.fields.values() for value in values]

    @property
    def tested(self) -> int:
        return sum(not value.gap for value in self.values)


def coverages(report: Report, label: Label) -> list[Coverage]:
    kernels = {
        (op, name): kernel
        for part in report.run.parts_under(label)
        for op, kernel in part.all_kernels
        for name in (kernel.name, kernel.spec)
    }
    subjects = grouped(report.by_label[label], lambda result: (result.op, result.kernel))
    return [_coverage(report, results, kernels.get(key)) for key, results in sorted(subjects.items())]


def coverage_table(found: list[Coverage]) -> Table:
    rows = [
        (
            coverage.op,
            coverage.kernel,
            f"{coverage.tested} of {len(coverage.values)}",
            "; ".join(
                f"{name}: {', '.join(value.text for value in values if not value.gap)}"
                for name, values in coverage.fields.items()
                if not all(value.gap for value in values)
            ),
        )
        for coverage in found
    ]
    return Table("Coverage", ("op", "kernel", "values tested", "which"), rows)


def _coverage(report: Report, results: list[Result], kernel: KernelInfo | None) -> Coverage:
    op, kind = results[0].op, case_type(results[0].op)
    passed = [report.case(result.case) for result in results if result.status is Status.PASSED]
    failed = [report.case(result.case) for result in results if result.status.is_failure]
    skipped = [report.case(r.case) for r in results if r.status in (Status.UNSUPPORTED, Status.INVALID)]
    sizes, fields = {}, {}
    for name, domain in kind.domains().items():
        if isinstance(domain, Size) and name != "top_k":
            if name not in kind.lacks and (seen := list(map(attrgetter(name), passed + failed))):
                sizes[name] = min(seen), max(seen)
        elif name not in (*kind.lacks, "seed"):
            counts = (Counter(map(attrgetter(name), cases)) for cases in (passed, failed, skipped))
            fields[name] = list(_values(kind, name, kernel, *counts))
    return Coverage(op, results[0].kernel, sizes, fields)


def _values(
    kind: type[Case],
    name: str,
    kernel: KernelInfo | None,
    passed: Counter[object],
    failed: Counter[object],
    skipped: Counter[object],
) -> Iterator[Value]:
    domain = kind.domains()[name]
    if isinstance(domain, Choice):
        values = list(domain.choices)
    else:
        values = sorted({*domain.levels, *domain.edges, *passed, *failed}, key=lambda value: (value is not None, value))
    for value in values:
        gap = _obstacle(kind, name, value, kernel) if kernel and not kernel.load_failure else ""
        if not (gap or passed[value] or failed[value]):
            gap = "its cases got no verdict" if skipped[value] else _NOT_CHOSEN
        yield Value(domain.format(value), *((0, 0) if gap else (passed[value], failed[value])), gap)


def _obstacle(kind: type[Case], name: str, value: object, kernel: KernelInfo) -> str:
    shapes_the_layout = name in (*SORTED_FIELDS, "block_size_m") and name not in kind.options()
    if shapes_the_layout and not (name in kernel.parameters or kernel.takes_blocks):
        return "the kernel takes no sorted layout"
    if name in kernel.unnamed_options(kind.op) and value != getattr(kind, name):
        return "the kernel does not name it"
    if name == "strided" and value not in ("all", *kernel.parameters):
        return "the kernel does not name it"
    if name == "w_format" and value not in (OWN_FORMAT, *(second for _, second in kernel.operand_formats)):
        return "the kernel does not declare it"
    if name == "extra" and value not in ("none", *kernel.accepts):
        return "the kernel has not opted in"
    return ""
