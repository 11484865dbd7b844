"""Several runs as one."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from moeverify.errors import UsageError
from moeverify.outcome import Status
from moeverify.records.judged import KernelRecord
from moeverify.records.part import Label, Part, family
from moeverify.records.result import Result
from moeverify.records.run import UNFINISHED, Run
from moeverify.records.sources import differing, listed

_STRONGEST_FIRST = ("device", "emulated", "simulated", "interpreted")


def merged(runs: Sequence[Run], command: str) -> Run:
    """The order of the runs does not matter, nor whether some were merged before."""
    _check_timed_devices(runs)
    runs = sorted(runs, key=lambda run: min(map(_rank, run.all_parts)))
    parts = sorted((part for run in runs for part in run.all_parts), key=_rank)
    kernels = {op: kernel for part in reversed(parts) for op, kernel in part.kernels.items()}
    records = [record for run in runs for record in run.kernel_records]
    measured = {part.ceilings for part in parts if part.ceilings}
    return Run(
        command,
        min(run.started for run in runs),
        parts[0].commit,
        parts[0].machine,
        {op: kernels[op] for part in parts for op in part.kernels},
        list(dict.fromkeys(case for part in parts for case in part.planned)),
        list(dict.fromkeys([*(remark for run in runs for remark in run.remarks), *_differences(parts, records)])),
        max(run.finished or run.started for run in runs),
        _results(runs, parts, _namesakes(records)),
        {op: rivals for part in reversed(parts) for op, rivals in part.rivals.items()},
        measured.pop() if len(measured) == 1 else None,
        sorted({label for part in parts for label in part.labels}),
        parts=parts,
        shortfalls=sorted({shortfall for run in runs for shortfall in _shortfalls(run)}),
    )


def _shortfalls(run: Run) -> list[str]:
    """The fuzzer plans no cases, so none would be missed."""
    return [*run.shortfalls, UNFINISHED] if run.finished is None and not run.planned else run.shortfalls


def _rank(part: Part) -> tuple[int, list[Label], int, str]:
    strengths = (_STRONGEST_FIRST.index(label.evidence) for label in part.labels if label.evidence in _STRONGEST_FIRST)
    return (
        min(strengths, default=len(_STRONGEST_FIRST)),
        part.labels,
        part.shard.index if part.shard else 0,
        part.started,
    )


def _results(runs: Sequence[Run], parts: list[Part], namesakes: set[str]) -> list[Result]:
    """A doubled shard counts once, and by its worse result, so that running it again cannot hide a failure."""
    copies = Counter(map(_identity, parts))
    kept: dict[Hashable, Result] = {}
    for number, run in enumerate(runs):
        doubled = {
            (label, case, name): _identity(part)
            for part in run.all_parts
            if copies[_identity(part)] > 1
            for label in part.labels
            for case in part.planned
            for _, kernel in part.all_kernels
            for name in (kernel.name, kernel.spec)
        }
        for line, result in enumerate(run.results):
            origin = doubled.get((result.planned_label, result.case, result.kernel), (number, line))
            key = (origin, result.planned_label, result.case, result.kernel)
            named = _by_spec(result, run) if result.kernel in namesakes else result
            kept[key] = max(kept.get(key, named), named, key=_severity)
    return list(kept.values())


def _identity(part: Part) -> Hashable:
    return (family(part), part.shard.index) if part.shard else repr(part)


def _severity(result: Result) -> tuple[bool, bool]:
    return result.status.is_failure, result.status is not Status.INVALID


def _namesakes(records: list[KernelRecord]) -> set[str]:
    """Runners may keep one file under different paths, so a kernel is another only if its source differs too."""

    def are_different(one: KernelRecord, other: KernelRecord) -> bool:
        ours, theirs = one.kernels[0], other.kernels[0]
        if ours.name != theirs.name or ours.spec == theirs.spec:
            return False
        code = [{source.digest for source in kernel.sources if source.is_python} for kernel in (ours, theirs)]
        changed = any(source.is_python for source in differing([*one.sources, *other.sources]))
        return ours.source_hash != theirs.source_hash or changed or (all(code) and code[0] != code[1])

    return {one.kernels[0].name for one, other in combinations(records, 2) if are_different(one, other)}


def _by_spec(result: Result, run: Run) -> Result:
    kernels = (part.kernels.get(result.op) for part in run.parts_under(result.planned_label))
    return replace(result, kernel=next((k.spec for k in kernels if k and k.name == result.kernel), result.kernel))


def _differences(parts: list[Part], records: list[KernelRecord]) -> Iterator[str]:
    if len(commits := dict.fromkeys(part.commit or "none" for part in parts)) > 1:
        yield f"The merged runs are of different commits: {', '.join(commits)}."
    sources = {(kernel.spec, kernel.source_hash) for part in parts for kernel in part.kernels.values()}
    for spec, count in sorted(Counter(spec for spec, source in sources if source).items()):
        if count > 1:
            yield f"The merged runs had {count} different sources of {spec}."
    for spec in dict.fromkeys(record.kernels[0].spec for record in records):
        if changed := differing(s for record in records if record.kernels[0].spec == spec for s in record.sources):
            yield f"Of the files that {spec} loaded, the merged runs had different sources of {listed(changed)}."


def _check_timed_devices(runs: Sequence[Run]) -> None:
    """A result names only its architecture, which covers products of very different speeds."""
    devices: dict[Label, set[str]] = {}
    for run in runs:
        for label in {result.label for result in run.results if result.timing}:
            gpus = (gpu for part in run.parts_under(label) for gpu in part.machine.gpus if gpu.arch == label.arch)
            found = {f"{gpu.name} with {gpu.compute_units} CUs" for gpu in gpus}
            if devices.setdefault(label, found) != found:
                names = " and ".join(sorted(devices[label] | found))
                raise UsageError(f"these runs hold timings of unlike {label.arch} devices, {names}; merge them apart")
