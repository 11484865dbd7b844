"""A run: what was planned, on what, and the results so far."""

from collections import Counter
from dataclasses import dataclass, field, fields
from itertools import product

from moeverify.outcome import Status
from moeverify.records.judged import (
    KernelRecord,
    edited,
    idle_configs,
    kernel_records,
    mostly_refused,
    unanswered,
    unjudged,
)
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.part import Label, Part, Shard, shard_faults
from moeverify.records.result import INTERPRETED, SIMULATED, Result
from moeverify.records.timing import Ceilings

UNFINISHED = "it did not finish"


@dataclass
class Run:
    command: str
    started: str
    commit: str | None
    machine: Machine
    # By op.
    kernels: dict[str, KernelInfo]
    planned: list[str]
    # What a reader must know of the run as a whole, such as the accumulation model in use.
    remarks: list[str] = field(default_factory=list)
    finished: str | None = None
    results: list[Result] = field(default_factory=list)
    # Of a benchmark: each op's other kernels, and what the device was measured to reach.
    rivals: dict[str, list[KernelInfo]] = field(default_factory=dict)
    ceilings: Ceilings | None = None
    # These five are as in a Part.
    labels: list[Label] = field(default_factory=list)
    shard: Shard | None = None
    hosts: list[Machine] = field(default_factory=list)
    named: list[str] = field(default_factory=list)
    tables: dict[str, list[str]] = field(default_factory=dict)
    # Of a run that was merged, or is of several kernels or architectures. `machine` is then the foremost part's,
    # `kernels` has each op's first, and `planned` has each case once.
    parts: list[Part] = field(default_factory=list)
    # Why it is incomplete, where neither its plan nor its results can show that.
    shortfalls: list[str] = field(default_factory=list)

    @property
    def all_parts(self) -> list[Part]:
        """An ordinary run is its own only part."""
        if self.parts:
            return self.parts
        labels = self.labels or sorted({result.planned_label for result in self.results})
        return [Part(**{**{item.name: getattr(self, item.name) for item in fields(Part)}, "labels": labels})]

    def parts_under(self, label: Label) -> list[Part]:
        """Their machines gave the results that have this label."""
        parts = [part for part in self.all_parts if label in part.labels]
        # It was then simulated unasked.
        return parts if parts or label.evidence != SIMULATED else self.parts_under(label._replace(evidence=INTERPRETED))

    @property
    def counts(self) -> Counter[Status]:
        """What was only built has not passed: see `built`."""
        return Counter(result.status for result in self.results if not result.is_only_built)

    @property
    def built(self) -> int:
        return sum(result.is_only_built for result in self.results)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status.is_failure]

    @property
    def invalid(self) -> list[Result]:
        return [result for result in self.results if result.status is Status.INVALID]

    @property
    def missing(self) -> list[str]:
        """A case is listed once for each part that lacks it."""
        return [case for _, cases in self.missing_by_part for case in cases]

    @property
    def missing_by_part(self) -> list[tuple[Part, list[str]]]:
        if not self.parts:
            cases = {result.case for result in self.results}
            return [(self.all_parts[0], [case for case in self.planned if case not in cases])]
        done: dict[tuple[Label, str], set[str]] = {}
        for result in self.results:
            done.setdefault((result.planned_label, result.kernel), set()).add(result.case)
        missing = []
        for part in self.parts:
            names = {name for kernel in part.kernels.values() for name in (kernel.name, kernel.spec)}
            found = [done[key] for key in product(part.labels, names) if key in done]
            missing.append((part, [case for case in part.planned if not any(case in cases for cases in found)]))
        return missing

    @property
    def shard_faults(self) -> list[str]:
        """One sentence for each set of shards that are missing or doubled. A lone shard is a whole run."""
        return [] if self.shard else list(shard_faults(self.parts))

    @property
    def kernel_records(self) -> list[KernelRecord]:
        return kernel_records(self.all_parts, self.results)

    @property
    def warnings(self) -> list[str]:
        """What leaves the verdict as it is, but must be read with it."""
        ran = [record for record in self.kernel_records if not record.is_only_built]
        warnings = [warn(record.name, record.results) for record in ran for warn in (mostly_refused, idle_configs)]
        machines = (machine for record in ran for part in record.parts for machine in (part.machine, *part.hosts))
        warnings += [f"interpreted although {machine.host} has a GPU" for machine in machines if machine.unused_gpu]
        return list(dict.fromkeys(filter(None, warnings)))

    @property
    def gaps(self) -> list[str]:
        """Why the verdict is incomplete."""
        counted = ((len(self.invalid), "invalid"), (len(self.missing), "not run"))
        records = self.kernel_records
        gaps = [*(f"{count} {what}" for count, what in counted if count), *self.shortfalls, *self.shard_faults]
        gaps += unjudged(records)
        gaps += [gap for record in records for gap in (*unanswered(record), *edited(record))]
        # The fuzzer plans no cases ahead, so none is missing when it is killed.
        return list(dict.fromkeys(gaps)) if gaps or self.finished else [UNFINISHED]

    @property
    def exit_status(self) -> int:
        return 1 if self.failures else 2 if self.gaps else 0

    @property
    def headline(self) -> str:
        counts = self.counts
        word = ("PASSED" if counts[Status.PASSED] else "BUILT", "FAILED", "INCOMPLETE")[self.exit_status]
        statuses = [f"{counts[status]} {status}" for status in Status if counts[status] and status != "invalid"]
        built = [f"{self.built} built but not run"] if self.built else []
        return f"{word}: {', '.join([*statuses, *built, *self.gaps, *self.warnings])}"
