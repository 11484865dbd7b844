"""Which candidate wins one shape. The standing follows from the finished steps alone, so a search can resume."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

from moeverify.bench.timer import Entrant
from moeverify.cases import grids
from moeverify.cases.case import Case
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.result import Result
from moeverify.records.rounds import Change, change
from moeverify.records.timing import Timing
from moeverify.tune.steps import CHECK, FINAL, HEAT, TuningStep
from moeverify.tune.table import key_fields, sizes_of
from moeverify_kernels.tuned import Entry, rounded_tokens

Done = Mapping[TuningStep, Sequence[Result]]

_ROUND_WIDTH = 256


@dataclass(frozen=True)
class Contest:
    """A candidate is a variant of the shape, with a config."""

    shape: Case
    kernel: KernelInfo
    # With the incumbent and the default.
    candidates: list[Entrant]
    contenders: int
    # The fields in which the variants differ.
    searched: tuple[str, ...] = ()
    # What the table holds for this shape, and the candidate that stands for it.
    entry: Entry | None = None
    incumbent: Entrant | None = None
    # The kernel left to itself, which no entry should slow down.
    default: Entrant | None = None
    # In place of the configs that the kernel failed to list.
    barred: Mapping[Entrant, Result] = field(default_factory=dict)

    def standing(self, done: Done) -> "Standing":
        standing = Standing(self, done)
        try:
            standing.decide()
        except _Unfinished as unfinished:
            standing.pending = unfinished.steps
        return standing


class _Unfinished(Exception):
    def __init__(self, steps: list[TuningStep]) -> None:
        self.steps = steps


class Standing:
    """It is settled when nothing is pending. Then no winner means that the shape failed."""

    def __init__(self, contest: Contest, done: Done) -> None:
        self.contest, self._done = contest, done
        self.pending: list[TuningStep] = []
        self.winner: Entrant | None = None
        # Each candidate's latest timing, or what put it out.
        self.results = dict(contest.barred)
        self.last_steps: dict[Entrant, str] = {}
        self._references = [found for found in (contest.incumbent, contest.default) if found]

    def decide(self) -> None:
        ranked = self._ranked()
        raced: set[Entrant] = set()
        while finalists := self._finalists(ranked):
            if not raced.issuperset(finalists):
                self._take([TuningStep(FINAL, tuple(finalists))])
                raced = set(finalists)
            elif self._passes_boundaries(leader := self._leader(finalists)):
                self.winner = leader
                return

    def timing(self, candidate: Entrant) -> Timing:
        timing = self.results[candidate].timing
        assert timing is not None
        return timing

    def is_sound(self, candidate: Entrant) -> bool:
        return candidate in self.results and self.results[candidate].status is Status.PASSED

    def _ranked(self) -> list[Entrant]:
        """The challengers that are right on the shape, the fastest first if the final cannot hold them all."""
        contest = self.contest
        self._take(TuningStep(CHECK, (found,)) for found in contest.candidates if found not in contest.barred)
        sound = [found for found in filter(self.is_sound, contest.candidates) if found not in self._references]
        if len(sound) + len(self._references) <= contest.contenders:
            return sound
        self._take(
            TuningStep(HEAT, tuple(sound[at : at + contest.contenders]))
            for at in range(0, len(sound), contest.contenders)
        )
        return sorted(filter(self.is_sound, sound), key=lambda found: self.timing(found).microseconds)

    def _finalists(self, ranked: list[Entrant]) -> list[Entrant]:
        finalists = list(filter(self.is_sound, [*self._references, *ranked]))[: self.contest.contenders]
        return [] if finalists == [self.contest.default] else finalists

    def _leader(self, finalists: list[Entrant]) -> Entrant:
        """A challenger must beat the incumbent significantly, and the default must so beat whichever is left."""
        contest = self.contest
        others = [found for found in finalists if found != contest.default]
        leader = min(others, key=lambda found: self.timing(found).microseconds)
        if contest.incumbent in finalists and not self._beats(leader, contest.incumbent):
            leader = contest.incumbent
        if contest.default in finalists and self._beats(contest.default, leader):
            return contest.default
        return leader

    def _beats(self, candidate: Entrant, other: Entrant) -> bool:
        return change(self.timing(other).rounds, self.timing(candidate).rounds) is Change.FASTER

    def _passes_boundaries(self, leader: Entrant) -> bool:
        self._try([(leader, case) for case in boundary_cases(parse_case(leader.case_id))])
        if self.is_sound(leader):
            return True
        # Configs share most faults, and one case for each is far cheaper than all of them for one after another.
        telling = parse_case(self.results[leader].case)
        alike = [found for found in self.contest.candidates if found.case_id == leader.case_id]
        self._try([(found, telling) for found in filter(self.is_sound, alike)])
        return False

    def _try(self, trials: list[tuple[Entrant, Case]]) -> None:
        steps = [TuningStep(CHECK, (replace(candidate, case_id=case.id),)) for candidate, case in trials]
        for (candidate, _), step in zip(trials, steps, strict=True):
            result = self._done[step][0] if step in self._done else None
            if result and result.status not in (Status.PASSED, Status.UNSUPPORTED) and self.is_sound(candidate):
                self.results[candidate], self.last_steps[candidate] = result, "boundary"
        self._require(steps)

    def _take(self, steps: Iterable[TuningStep]) -> None:
        steps = list(steps)
        for step in filter(self._done.__contains__, steps):
            self.results |= zip(step.entrants, self._done[step], strict=True)
            self.last_steps |= dict.fromkeys(step.entrants, step.kind)
        self._require(steps)

    def _require(self, steps: list[TuningStep]) -> None:
        if missing := [step for step in steps if step not in self._done]:
            raise _Unfinished(missing)


@cache
def boundary_cases(case: Case) -> list[Case]:
    """Both ends of the tokens that its entry will serve, and the op's own boundaries under the same options."""
    cases = [
        _harder(case.but(T=case.T // 2 + 1), routing="hot", data="rounding"),
        _harder(case.but(T=max(1, case.T - 1)), routing="dropped"),
        _harder(case.but(T=max(case.T, rounded_tokens(case.T))), routing="skewed", data="rounding"),
    ]
    options = {name: value for name, value in key_fields(case).items() if name not in sizes_of(case)}
    boundaries = list(grids.boundaries(type(case)))
    # A kernel or a plan that refuses ragged widths must still meet ragged sort blocks.
    round_widths = dict.fromkeys(case.dimensions(), _ROUND_WIDTH)
    boundaries += [found.but(**round_widths) for found in boundaries if found.routing == "hot"]
    for boundary in boundaries:
        with suppress(UsageError):  # A plan or a padding rules some sizes out.
            cases.append(boundary.but(**options))
    return [found for found in dict.fromkeys(cases) if found.is_meaningful()]


def _harder(case: Case, **changes: str) -> Case:
    for name, value in changes.items():
        with suppress(UsageError):  # Not every op has every field.
            case = case.but(**{name: value})
    return case
