"""Whether each kernel of a run was judged at all, on all that the user asked for, and on one version of its source.

No failure is not yet a pass: a kernel that refuses every real case, or a stub that returns zeros, has none either.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from moeverify.outcome import REFUSING_CONFIG, Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.part import Label, Part
from moeverify.records.result import COMPILED, Result
from moeverify.records.sources import Source, differing, listed, unshared

NOTHING_JUDGED = "nothing was judged"

_LONGEST_REASON = 160


@dataclass
class KernelRecord:
    """One kernel on one architecture, over all the parts that checked it."""

    name: str
    labels: tuple[Label, ...]
    results: list[Result]
    parts: list[Part] = field(default_factory=list)
    kernels: list[KernelInfo] = field(default_factory=list)

    @property
    def is_judged(self) -> bool:
        """Failing to load is a failure, but one that a ledger could excuse with no case ever run."""
        return any(result.judges_kernel for result in self.results) and not all(k.load_failure for k in self.kernels)

    @property
    def is_only_built(self) -> bool:
        return all(label.evidence == COMPILED for label in self.labels)

    @property
    def is_left_to_other_shards(self) -> bool:
        """One shard may hold only a kernel's empty cases. If it refused none, the merged run decides."""
        is_lone_shard = len(self.parts) == 1 and self.parts[0].shard is not None and self.parts[0].shard.count > 1
        return is_lone_shard and all(result.status is Status.PASSED for result in self.results)

    @property
    def sources(self) -> list[Source]:
        return sources_of(self.kernels, self.results)

    def refused_among(self, cases: Iterable[str]) -> list[Result]:
        wanted = set(cases)
        return [result for result in self.results if result.case in wanted and result.is_refusal]


def kernel_records(parts: Sequence[Part], results: Sequence[Result]) -> list[KernelRecord]:
    by_kernel: defaultdict[tuple[Label, str, str], list[Result]] = defaultdict(list)
    for result in results:
        by_kernel[result.planned_label, result.op, result.kernel].append(result)
    records: dict[tuple[tuple[Label, ...], str, str], KernelRecord] = {}
    for part in parts:
        labels = tuple(sorted(part.labels))
        for op, kernel in part.all_kernels:
            # Where two kernels have one name, their results go by their specs.
            name = kernel.spec if any((label, op, kernel.spec) in by_kernel for label in labels) else kernel.name
            own = [result for label in labels for result in by_kernel.get((label, op, name), ())]
            # Only the fuzzer owes a kernel results without having planned any.
            if own or not (part.planned or part.shard):
                record = records.setdefault((labels, op, name), KernelRecord(name, labels, own))
                record.parts.append(part)
                record.kernels.append(kernel)
    return list(records.values())


def sources_of(kernels: Iterable[KernelInfo], results: Iterable[Result]) -> list[Source]:
    imported = [source for kernel in kernels for source in kernel.sources]
    return imported + [source for result in results for source in result.sources]


def unjudged(records: Sequence[KernelRecord]) -> Iterator[str]:
    """Neither a build, another kernel nor another architecture makes up for a kernel that got no verdict."""
    judged = {record.labels for record in records if record.is_judged}
    if not judged:
        yield f"{NOTHING_JUDGED}{remark_on_zeros([result for record in records for result in record.results])}"
        return
    for record in records:
        if record.is_judged or record.is_only_built or record.is_left_to_other_shards:
            continue
        place = " and ".join(map(str, record.labels))
        subject = f"of {record.name} on {place}" if record.labels in judged else f"on {place}"
        yield f"{NOTHING_JUDGED} {subject}{remark_on_zeros(record.results)}"


def remark_on_zeros(results: Iterable[Result]) -> str:
    return " but cases whose answer is zero" if any(result.answer_is_zero for result in results) else ""


def unanswered(record: KernelRecord) -> Iterator[str]:
    """Each case that the user named needs a verdict, and so does some row of each table."""
    if refused := record.refused_among(case for part in record.parts for case in part.named):
        more = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
        yield f"{record.name} gave no verdict on the named case {refused[0].case}{more}"
    for table in dict.fromkeys(table for part in record.parts for table in part.tables):
        rows = {case for part in record.parts for case in part.tables.get(table, ())}
        if record.refused_among(rows) and not any(r.judges_kernel and r.case in rows for r in record.results):
            yield f"{record.name} was judged on no row of {table}"


def edited(record: KernelRecord) -> Iterator[str]:
    changed = [source for source in differing(record.sources) if source.is_python]
    if changed := changed or unshared(kernel.sources for kernel in record.kernels if not kernel.is_built_in):
        yield f"{record.name} was checked with different sources of {listed(changed)}"
    elif len({kernel.source_hash for kernel in record.kernels} - {None}) > 1:
        yield f"{record.name} was checked with different sources"


def mostly_refused(name: str, results: Sequence[Result]) -> str | None:
    """With the main reason, if most of this kernel's cases were unsupported."""
    count = sum(result.status is Status.UNSUPPORTED for result in results)
    if 2 * count <= len(results):
        return None
    reason = f"; main reason: {main_refusal(results)}" if main_refusal(results) else ""
    return f"most cases of {name} were refused ({count} of {len(results)}{reason})"


def idle_configs(name: str, results: Sequence[Result]) -> str | None:
    """The declared configs that refused every case which the others passed."""
    notes = [set(result.notes) for result in results if result.status is Status.PASSED and result.judges_kernel]
    idle = sorted(note for note in set.intersection(*notes or [set()]) if note.startswith(REFUSING_CONFIG))
    if not idle:
        return None
    more = f" and {len(idle) - 1} more" if len(idle) > 1 else ""
    return f"{name} was never judged under config {_brief(idle[0].removeprefix(REFUSING_CONFIG))}{more}"


def main_refusal(results: Iterable[Result]) -> str | None:
    reasons = Counter(result.message.partition("\n")[0] for result in results if result.status is Status.UNSUPPORTED)
    return _brief(reasons.most_common(1)[0][0]) if reasons else None


def _brief(reason: str) -> str:
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON].rsplit(' ', 1)[0]} ..."
