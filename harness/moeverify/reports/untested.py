"""What went untested, and why."""

from collections import Counter
from collections.abc import Iterator

from moeverify.outcome import Status
from moeverify.reports.coverage import Coverage
from moeverify.reports.report import Report
from moeverify.reports.summary import grouped
from moeverify.reports.table import Table
from moeverify.reports.text import counted
from moeverify.results.part import Label
from moeverify.results.result import COMPILED

# What a kind of evidence cannot show, and why.
_BEYOND = {
    "emulated": ("speed, and the real hardware's behaviour", "the device is an emulator"),
    "interpreted": ("the compiled code, the matrix cores and speed", "the interpreter runs the source on a CPU"),
    COMPILED: ("values, memory safety and speed", "a build is never run"),
}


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
    elif not any(result.timing for result in results):
        yield "all", "speed", "no case was timed, which is what `moeverify bench` does"
    if label.formats != label.arch:
        yield "all", f"{label.formats} itself", f"only its number formats were used, on {label.arch}"
    for coverage in coverages:
        gaps = [(name, value) for name, values in coverage.fields.items() for value in values if value.gap]
        for why, lacking in grouped(gaps, lambda pair: pair[1].gap).items():
            fields = grouped(lacking, lambda pair: pair[0]).items()
            lists = (f"{name}: {', '.join(value.text for _, value in pairs)}" for name, pairs in fields)
            yield coverage.kernel, "; ".join(lists), why
