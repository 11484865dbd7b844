"""From shapes and kernels to contests: who takes part in each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from moeverify.bench.timer import Entrant, contender_count
from moeverify.cases.case import Case
from moeverify.child.requests import ListConfigs
from moeverify.errors import UsageError
from moeverify.outcome import Finding
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Gpu
from moeverify.records.result import Result
from moeverify.runner.checker import Checker
from moeverify.tune.contest import Contest
from moeverify.tune.steps import result_of
from moeverify.tune.table import are_rivals, entry_for, key_fields
from moeverify_kernels.tuned import Entry, key_of


@dataclass(frozen=True)
class Search:
    """What a user asked to have tuned."""

    shapes: Sequence[Case]
    # As JSON, in place of the kernel's own.
    configs: Sequence[str] = ()
    with_variants: bool = True


def distinct_shapes(cases: Iterable[Case]) -> list[Case]:
    """Of the cases that one entry would serve, the first with the most tokens."""
    shapes: dict[object, Case] = {}
    for case in cases:
        key = (case.op, *key_of(key_fields(case)).items())
        if key not in shapes or case.T > shapes[key].T:
            shapes[key] = case
    return list(shapes.values())


class ContestMaker:
    def __init__(self, search: Search, checker: Checker, gpu: Gpu, entries: Sequence[Entry]) -> None:
        self._search, self._checker, self._gpu, self._entries = search, checker, gpu, entries

    def contests(self, kernels: Mapping[str, KernelInfo]) -> list[Contest]:
        """One for the configs of each shape as it stands, and one for its variants, whose numerics may differ."""
        contests = []
        for shape in distinct_shapes(self._search.shapes):
            kernel = kernels[shape.op]
            if self._search.configs and not (kernel.load_failure or "config" in kernel.parameters):
                raise UsageError(f"--config is given, but {kernel.name} has no parameter `config`")
            contests.append(self._contest(kernel, shape, []))
            if self._search.with_variants and (variants := shape.tuning_variants(kernel.parameters)):
                contests.append(self._contest(kernel, shape, variants))
        if not (contests := [contest for contest in contests if contest.candidates]):
            names = " or ".join(kernel.name for kernel in kernels.values())
            raise UsageError(f"there is nothing to tune: {names} offers no `candidates` or `configs` for these shapes")
        return list(_without_repeats(contests, self._gpu))

    def _contest(self, kernel: KernelInfo, shape: Case, variants: list[Case]) -> Contest:
        searched = tuple(
            name for name, value in key_fields(shape).items() if any(getattr(v, name) != value for v in variants)
        )
        cases = variants if searched else [shape]
        candidates, barred = self._candidates(kernel, cases, with_bare=bool(searched))
        place = entry_for(kernel.spec, self._gpu, shape, searched)
        entry = next((entry for entry in self._entries if are_rivals(entry, place)), None)
        incumbent = default = None
        if len(candidates) > len(barred):
            incumbent = _standing_for(entry, kernel, cases) if entry else None
            # Declared configs are all that such a kernel is ever given.
            if not (searched or kernel.configs or self._search.configs or incumbent == Entrant(kernel.spec, shape.id)):
                default = Entrant(kernel.spec, shape.id)
        candidates = list(dict.fromkeys([*candidates, *filter(None, (incumbent, default))]))
        contenders = contender_count(shape, self._checker.target)
        return Contest(shape, kernel, candidates, contenders, searched, entry, incumbent, default, barred)

    def _candidates(
        self, kernel: KernelInfo, cases: list[Case], with_bare: bool
    ) -> tuple[list[Entrant], dict[Entrant, Result]]:
        """With `with_bare`, a case for which there are no configs is a candidate by itself."""
        candidates, barred = [], {}
        for case in cases:
            bare = Entrant(kernel.spec, case.id)
            try:
                candidates += [replace(bare, config=text) for text in self._configs(kernel, case)] or (
                    [bare] if with_bare else []
                )
            except Finding as finding:
                candidates.append(bare)
                found = {"status": finding.status, "message": finding.message}
                barred[bare] = result_of(bare, kernel, self._checker.target, **found)
        return candidates, barred

    def _configs(self, kernel: KernelInfo, case: Case) -> list[str]:
        kernel.require_loaded()
        if self._search.configs or not (kernel.configs or kernel.has_candidates):
            return list(self._search.configs)
        try:
            return self._checker.alone(ListConfigs(kernel.spec, self._checker.target, case.id))
        except Finding as finding:
            raise Finding(finding.status, f"its `candidates` function: {finding.message}") from None


def _standing_for(entry: Entry, kernel: KernelInfo, cases: list[Case]) -> Entrant | None:
    """None if the entry names a variant that no longer exists."""
    case = next((case for case in cases if entry.serves(key_of(key_fields(case)))), None)
    return Entrant(kernel.spec, case.id, None if entry.config == "null" else entry.config) if case else None


def _without_repeats(contests: list[Contest], gpu: Gpu) -> Iterator[Contest]:
    """Shapes that differ only in a searched field compete for one entry."""
    taken: list[Entry] = []
    for contest in contests:
        place = entry_for(contest.kernel.spec, gpu, contest.shape, contest.searched)
        if not any(are_rivals(place, other) for other in taken):
            taken.append(place)
            yield contest
