"""Which values of each field got a verdict, what went untested, and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from moeverify.cases.case import SORTED_FIELDS, Case
from moeverify.cases.domains import Choice, Size
from moeverify.ops import case_type
from moeverify.outcome import Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.part import Label
from moeverify.records.result import COMPILED, Result
from moeverify.reports.figures import Table
from moeverify.reports.report import Report
from moeverify.reports.summary import grouped
from moeverify.reports.text import counted
from moeverify.routing import forms_named

_NOT_CHOSEN = "no case of this run has it"

# What a kind of evidence cannot show, and why.
_BEYOND = {
    "emulated": ("speed, and the real hardware's behaviour", "the device is an emulator"),
    "simulated": (
        "speed, caches, hazards of timing, the last bit of exp and division, and the chip's own defects",
        "a simulator executes the assembly, as AMD's manuals describe it",
    ),
    "interpreted": ("the compiled code, the matrix cores and speed", "the interpreter runs the source on a CPU"),
    COMPILED: ("values, memory safety and speed", "a build is never run"),
}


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
        elif name not in (*kind.lacks, "seed") and _applies(kind, name, kernel, passed + failed):
            counts = (Counter(map(attrgetter(name), cases)) for cases in (passed, failed, skipped))
            fields[name] = list(_values(kind, name, kernel, *counts))
    return Coverage(op, results[0].kernel, sizes, fields)


def _applies(kind: type[Case], name: str, kernel: KernelInfo | None, judged: list[Case]) -> bool:
    """False for a field that means nothing to this kernel, so that it is not called untested."""
    if not all(case.is_default(name) for case in judged):
        return True
    if name in (*kind.declared_fields(), "tile_config"):
        return bool(kernel and kernel.operand_formats and name in kind.format_fields)
    return not kernel or name not in kernel.unnamed_options(kind.op) or kernel.could_vary(kind.op, name)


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
        values = [*domain.choices, *(value for value in domain.on_request if passed[value] or failed[value])]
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
        return "the kernel takes no sorted routes"
    if any(name in form.fixed_fields for form in forms_named(kernel.parameters)) and value != getattr(kind, name):
        return "the kernel's form of routing does not vary it"
    if name in kernel.unnamed_options(kind.op) and value != getattr(kind, name):
        return "the kernel has no such parameter"
    if name == "strided" and value not in ("all", *kernel.parameters):
        return "the kernel has no such parameter"
    if value not in kernel.pinned.get(name, [value]):
        return "the kernel pins another value"
    if name == "extra" and value not in ("none", *kernel.accepts):
        return "the kernel has not opted in"
    return ""


def untested_table(report: Report, label: Label, coverages: list[Coverage]) -> Table:
    return Table("Untested, and why", ("kernel", "untested", "why"), list(_rows(report, label, coverages)))


def _rows(report: Report, label: Label, coverages: list[Coverage]) -> Iterator[tuple[str, str, str]]:
    results = report.by_label[label]
    for kernel, count in Counter(kernel for kernel, _ in report.missing.get(label, ())).items():
        yield kernel, counted(count, "case"), "not run: the run ended early"
    yield from (("all", "a shard's cases", why) for why in report.run.shard_faults if f"missing on {label}" in why)
    if shard := report.run.shard:
        yield "all", "the other shards' cases", f"this run is shard {shard.index}/{shard.count}"
    unjudged = (result for result in results if result.status in (Status.UNSUPPORTED, Status.INVALID))
    for (kernel, why), count in Counter((r.kernel, f"{r.status}: {r.message}") for r in unjudged).most_common():
        yield kernel, counted(count, "case"), why
    if label.evidence in _BEYOND:
        yield "all", *_BEYOND[label.evidence]
    else:
        timed = {result.kernel for result in results if result.timing}
        untimed = dict.fromkeys(result.kernel for result in results if result.kernel not in timed) if timed else ["all"]
        yield from ((kernel, "speed", "no case was timed, which is what `moeverify bench` does") for kernel in untimed)
    if label.formats != label.arch:
        yield "all", f"{label.formats} itself", f"only its number formats were used, on {label.arch}"
    for coverage in coverages:
        gaps = [(name, value) for name, values in coverage.fields.items() for value in values if value.gap]
        for why, lacking in grouped(gaps, lambda pair: pair[1].gap).items():
            fields = grouped(lacking, lambda pair: pair[0]).items()
            lists = (f"{name}: {', '.join(value.text for _, value in pairs)}" for name, pairs in fields)
            yield coverage.kernel, "; ".join(lists), why
