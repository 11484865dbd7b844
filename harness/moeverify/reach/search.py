"""The search for cases on both sides of every condition that a kernel puts on its sizes.

It has no clock and no randomness, so one source gives the same cases in every shard and worker.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from moeverify.cases.case import SORT_BLOCKS, Case
from moeverify.cases.domains import Size
from moeverify.cases.grids import levels_of, meaningful
from moeverify.cases.strategies import LEAST_CHANCES
from moeverify.reach.solving import Goal, Solver, goals, in_parts
from moeverify.reach.terms import COMPARISONS, FLAG, Term
from moeverify.records.kernel_info import KernelInfo

MOST_CALLS = 300
# In cases and in `Cost.steps`: for those that give a condition a new outcome, their variants, and those at a limit.
_FOR_OUTCOMES, _FOR_VARIANTS, _FOR_LIMITS = (64, 16_000), (18, 600), (16, 900)
# About in bytes: what the search may spend on all its large calls, and what is not large.
_MOST_WORK, _SMALL_WORK = 1 << 27, 1 << 21
# A larger case would be too slow on any machine.
_MOST_BYTES = 1 << 30
_MOST_STEPS_TO_VARY = 150
_THIN = 32
_WIDER, _WIDER_DIMENSION = {"T": 70, "E": 72, "top_k": 5}, 136
# Beyond this, only the first and last tokens have routes, unless the condition counts those.
_MOST_DENSE_ROUTES = 1 << 14
_TRIES = 4


@dataclass(frozen=True)
class Probe:
    """What a call without its launches showed."""

    tests: Mapping[str, Term] = field(default_factory=dict)
    divisions: Mapping[str, Term] = field(default_factory=dict)
    # How the kernel declined the case, if it did.
    refusal: str = ""
    # Whether it ran nothing that was compiled beforehand.
    shows_source: bool = False
    # Whether it killed its process, or hung.
    is_fatal: bool = False

    @property
    def conditions(self) -> dict[str, Term]:
        parts = {f"{place} in {n}": in_parts(term, n) for place, term in self.divisions.items() for n in (1, 2)}
        return {**self.tests, **parts}


class OutOfCalls(Exception):
    """Also raised by a `call` that can serve no more."""


def with_learned_cases(kernel: KernelInfo, fixed: list[Case], call: Callable[[Case], Probe]) -> KernelInfo:
    """`fixed` is the rest of its suite."""
    search = _Search(kernel, fixed, call)
    with suppress(OutOfCalls):
        search.run()
    wanted = {case: None for case in search.for_outcomes if case not in fixed}
    outcomes = _within(list(wanted), *_FOR_OUTCOMES)
    variants = [other for case in outcomes for other in search.variants(case) if not kernel.obstacle(other)]
    limits = _within([case for case in search.for_limits if case not in wanted], *_FOR_LIMITS)
    return replace(
        kernel,
        learned=[case.id for case in dict.fromkeys([*outcomes, *_within(variants, *_FOR_VARIANTS), *limits])],
        unaffordable=[case.id for case in wanted if case not in outcomes],
        shows_source=search.shows_source,
    )


class _Search:
    def __init__(self, kernel: KernelInfo, fixed: list[Case], call: Callable[[Case], Probe]) -> None:
        self._kernel, self._call, self._kind = kernel, call, type(fixed[0])
        sizes = (name for name, domain in self._kind.domains().items() if isinstance(domain, Size))
        self._sizes = [name for name in sizes if name not in (*self._kind.lacks, *kernel.pinned)]
        self._tried = {(name, getattr(case, name)) for case in fixed for name in self._sizes}
        self._probes: dict[Case, Probe] = {}
        self._work_left = _MOST_WORK
        self._bases: list[Case] = []
        self._places: set[str] = set()
        self._outcomes: set[tuple[str, bool]] = set()
        self._queue: deque[Case] = deque()
        # Ordered sets.
        self.for_outcomes: dict[Case, None] = {}
        self.for_limits: dict[Case, None] = {}

    @property
    def shows_source(self) -> bool:
        return any(self._probes[base].shows_source for base in self._bases)

    def run(self) -> None:
        """Sizes come before options, of which the fixed suite has every pair."""
        self._bases = self._plain_cases()
        for base in self._bases:
            self._meet(base)
        to_vary = deque(self._bases[:1])
        while self._queue or to_vary:
            if not self._queue:
                self._vary(to_vary.popleft())
                continue
            case = self._queue.popleft()
            new = {place: term for place, term in self._probe(case).conditions.items() if place not in self._places}
            self._places |= set(new)
            followed = self._followed(case, {place: term for place, term in new.items() if term.has(*COMPARISONS)})
            for place, term in followed.items():
                for goal in goals(term):
                    self._pursue(case, place, term, goal)
            if any(
                term.has(FLAG) and (self._is_resized(case) or followed.get(place, term).sizes)
                for place, term in new.items()
            ):
                to_vary.append(case)

    def variants(self, case: Case) -> Iterator[Case]:
        """A branch that one case reaches has had one routing and one kind of data, no option, and small sizes."""
        if case.cost().steps > _MOST_STEPS_TO_VARY or case.chances < LEAST_CHANCES:
            return
        plain = (name for name in self._sizes if any(getattr(case, name) == getattr(one, name) for one in self._bases))
        wider = case.rounded_up({name: _WIDER.get(name, _WIDER_DIMENSION) for name in plain})
        yield case.near(routing="dropped", data="normal")
        yield _with_each(case.near(routing="few", sequence="once"), wider)
        flags = (name for name in self._kernel.parameters if name in case.options() and getattr(case, name) is False)
        strided = case.near(routing="skewed", data="exact", layout="padded", sequence="refill")
        yield _with_each(strided, dict.fromkeys(flags, True))

    def _plain_cases(self) -> list[Case]:
        """One for each pair of formats. Balanced routing makes each expert's count a product of the sizes."""
        plain = self._kind().near(T=24, E=8, routing="balanced", data="rounding", block_size_m=64)
        round_sizes = plain.but(T=64, **dict.fromkeys(self._kind.dimensions(), 256))
        by_formats: dict[tuple[str, ...], list[Case]] = {}
        for case in self._kernel.fitted([plain, round_sizes]):
            by_formats.setdefault(tuple(case.format_pair), []).append(case)
        return [next((one for one in cases if not self._probe(one).refusal), cases[0]) for cases in by_formats.values()]

    def _probe(self, case: Case) -> Probe:
        if case not in self._probes:
            if len(self._probes) >= MOST_CALLS:
                raise OutOfCalls
            self._probes[case] = self._call(case)
            self._work_left -= _work(case) if _work(case) > _SMALL_WORK else 0
        return self._probes[case]

    def _meet(self, case: Case) -> bool:
        """Queue it, and say whether it gave a test a new outcome."""
        outcomes = {(place, bool(term.value)) for place, term in self._probe(case).tests.items()} - self._outcomes
        self._outcomes |= outcomes
        self._queue.append(case)
        return bool(outcomes)

    def _vary(self, case: Case) -> None:
        told = ("dtype", *self._kernel.parameters)
        choices = {name: levels for name, levels in levels_of(self._kind).items() if name in told and name != "top_k"}
        for name, levels in {**choices, "layout": ("odd", "transposed")}.items():
            for other in filter(None, (meaningful(case, **{name: level}) for level in levels)):
                if self._can_call(other) and self._meet(other) and self._is_resized(other) and not self._refuses(other):
                    self.for_outcomes[other] = None

    def _followed(self, case: Case, conditions: dict[str, Term]) -> dict[str, Term]:
        """With their slopes. A condition that is lost both by doubling and by halving a size gets none for it."""
        for name in self._sizes:
            left, size, step = set(conditions), getattr(case, name), case.step_of(name)
            for value in (2 * size, size // (2 * step) * step):
                if left and value and (other := meaningful(case, **{name: value})) and self._can_call(other):
                    for place, term in self._probe(other).conditions.items():
                        if place in left and term.shape == conditions[place].shape:
                            conditions[place] = conditions[place].following(name, value / size, term)
                            left.remove(place)
        return conditions

    def _pursue(self, start: Case, place: str, term: Term, goal: Goal) -> None:
        """A number that is no product of sizes is foretold only roughly, so each call corrects the next."""
        cases = self._solutions(start, term, goal)
        for _ in range(_TRIES):
            if not cases:
                return
            case = cases.pop(0)
            if self._is_in_fixed_suite(case) and place not in self._probe(start).tests:
                return
            if not self._can_call(case) or self._probe(case).is_fatal:
                is_new = place in self._probe(start).tests and not goal.is_met_in(term)
                (self.for_outcomes if is_new else self.for_limits)[case] = None
                return
            found = self._probe(case).conditions.get(place)
            if found is None or found.shape != term.shape:
                continue
            if goal.is_met_in(found):
                is_new = self._meet(case)
                if not (self._refuses(case) or self._is_in_fixed_suite(case)):
                    (self.for_outcomes if is_new else self.for_limits)[case] = None
                return
            if case.routing == start.routing:
                cases = [*self._solutions(case, term.with_values_of(found), goal)[:2], *cases]

    def _solutions(self, case: Case, term: Term, goal: Goal) -> list[Case]:
        def is_usable(case: Case) -> bool:
            cost = case.cost()
            can_be_told = case.is_exact or not case.has_bounds or case.chances >= LEAST_CHANCES
            return (
                can_be_told
                and cost.operand_bytes + cost.output_bytes <= _MOST_BYTES
                and not self._kernel.obstacle(case)
            )

        solved = Solver(case, self._sizes).cases(goal.demands(term))
        return list(filter(is_usable, dict.fromkeys(each for one in solved for each in self._thinned(one, term))))

    def _thinned(self, case: Case, term: Term) -> Iterator[Case]:
        """A costly case gets one call, and the least of all that its condition does not depend on."""
        if case.cost().steps <= _MOST_STEPS_TO_VARY:
            yield case
            return
        case = case.near(sequence="once")
        least = {"E": case.top_k + 1, **dict.fromkeys(case.dimensions(), _THIN)}
        free = (name for name in least if name in self._sizes and name not in term.sizes)
        thin = meaningful(case, **{name: min(getattr(case, name), least[name]) for name in free}) or case
        takes_block = "block_size_m" in self._kernel.parameters and "block_size_m" not in self._kernel.pinned
        blocks = [max(SORT_BLOCKS)] if takes_block and thin.routes > _THIN * thin.E else []
        # The condition may count sort blocks, or the routes that are live.
        for other in (*(thin.near(block_size_m=block) for block in blocks), thin):
            if other.routes > _MOST_DENSE_ROUTES:
                yield other.near(routing="ends")
            yield other
        yield case

    def _can_call(self, case: Case) -> bool:
        is_affordable = case in self._probes or _work(case) <= max(_SMALL_WORK, self._work_left // 2)
        return is_affordable and not self._kernel.obstacle(case)

    def _refuses(self, case: Case) -> bool:
        """A launcher may also object to what its launches have not written, and then does so to every case."""
        return self._probe(case).refusal not in ("", *(self._probe(base).refusal for base in self._bases))

    def _is_resized(self, case: Case) -> bool:
        return all(any(getattr(case, name) != getattr(base, name) for name in self._sizes) for base in self._bases)

    def _is_in_fixed_suite(self, case: Case) -> bool:
        """Whether it is a plain case with one size changed, to a value that the suite has."""
        changes = (
            {item for item in vars(case).items() if item[0] in case.domains() and getattr(base, item[0]) != item[1]}
            for base in self._bases
        )
        return any(len(changed) <= 1 and changed <= self._tried for changed in changes)


def _work(case: Case) -> int:
    cost = case.cost()
    return cost.operand_bytes + cost.output_bytes + cost.scratch_bytes + 16 * case.routes + cost.flops // 256


def _with_each(case: Case, changes: Mapping[str, object]) -> Case:
    """Of those that it can take."""
    for name, value in changes.items():
        case = meaningful(case, **{name: value}) or case
    return case


def _within(cases: list[Case], most: int, steps: int) -> list[Case]:
    """The cheapest of them that fit the budget."""
    kept = []
    for case in sorted(cases, key=lambda case: case.cost().steps)[:most]:
        if (steps := steps - case.cost().steps) >= 0:
            kept.append(case)
    return kept
