"""Which fields matter to a failure, from trials that change one at a time."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from moeverify.cases.case import FAR_LAYOUTS, Case
from moeverify.cases.domains import Choice, Size
from moeverify.shrink.search import changed, rungs_below, simplest, size_names

# Sizes that suit any tile, and the ladder that is climbed if such a size passes.
_ROUND = {"T": 128, "E": 16, "top_k": 4}
_ROUND_DIMENSION = 256
_LADDER = sorted({factor << bits for factor in (2, 3) for bits in range(20)})
# Fields with so many values are varied only if the shrunk case needed another than the simplest.
_COSTLY = ("routing", "layout", "strided", "sequence", "extra", "seed")
_MOST_STEPS = 200


class Relevance:
    """A condition is stated only if every failure that was seen meets it, and breaking it gave a pass."""

    def __init__(self, smallest: Case, fails: Callable[[Case], bool | None], failures: Collection[Case]) -> None:
        self._smallest, self._fails, self._failures = smallest, fails, failures
        self._contexts = [smallest]

    def conditions(self) -> Iterator[str]:
        case = self._smallest
        self._contexts += self._neighbours()
        needed_first = sorted(case.domains(), key=lambda name: getattr(case, name) == simplest(case, name))
        for name in (name for name in needed_first if name not in case.declared_fields()):
            domain = case.domains()[name]
            yield from self._of_size(name) if isinstance(domain, Size) else self._of_choice(name)

    def _neighbours(self) -> Iterator[Case]:
        """A small case may pass by luck, so a pass must also hold with more room, and with other draws."""
        case = self._smallest
        sizes = {name: max(getattr(case, name), getattr(type(case), name)) for name in size_names(case)}
        dimensions = {name: sizes[name] for name in case.dimensions()}
        redrawn = (changed(case, **room, seed=case.seed ^ 1) for room in (sizes, dimensions))
        roomy = next((other for other in redrawn if other and self._fails(other)), None)
        # If only rare values show the fault, nearly any change hides it. The first case had more of them.
        if roomy is None and (first := next(iter(self._failures))).cost().steps <= _MOST_STEPS:
            roomy = first
        yield from [roomy] if roomy and roomy != case else []
        # Another field may only have moved a size to the fault's edge, as padding does to a depth.
        for name in case.dimensions():
            longer = changed(roomy or case, **{name: getattr(case, name) + case.step_of(name)})
            if case.step_of(name) > 1 and longer and self._fails(longer):
                yield longer

    def _passes(self, name: str, value: Any) -> bool:
        outcomes = []
        for context in self._contexts:
            variant = changed(context, **{name: value})
            # If top_k or E had to give way, a pass says nothing about the other.
            if variant is not None and (name not in ("E", "top_k") or _differs_only_in(name, variant, context)):
                outcomes.append(self._fails(variant))
                if outcomes[-1] is not False:
                    return False
        return bool(outcomes)

    def _failing(self, name: str) -> set[Any]:
        return {getattr(case, name) for case in self._failures}

    def _of_size(self, name: str) -> Iterator[str]:
        value, step = getattr(self._smallest, name), self._smallest.step_of(name)
        # The search took a pass at face value, but here it must hold in every context.
        for size in rungs_below(self._smallest, name):
            if not self._passes(name, size) and size in self._failing(name):
                break
        least = min(self._failing(name))
        lower = [f"{name} > {least - step}"] if least > step and self._passes(name, least - step) else []
        others = list(self._above(name, value, step))
        yield from others if f"{name} = {value}" in others else [*lower, *others]

    def _above(self, name: str, value: int, step: int) -> Iterator[str]:
        unit = _ROUND.get(name, _ROUND_DIMENSION)
        round_size = (value // unit + 1) * unit
        if value % unit == 0 < value or not self._passes(name, round_size):
            return
        rungs = (size for size in _LADDER if value < size <= 2 * round_size and size % step == 0)
        # The rungs are all round, so they alone would make a ragged tile look like an upper limit.
        ladder = [value + step, *rungs, round_size + step]
        passing = {round_size, *(size for size in ladder if self._passes(name, size))}
        failing = self._failing(name)
        if min(passing) > max(failing):
            if min(passing) == max(failing) + step:
                yield f"{name} = {value}" if len(failing) == 1 else f"{name} < {min(passing)}"
                return
            if len(passing) > 2:
                yield f"{name} < {min(passing)}"
                return
        tile = min(size & -size for size in passing)
        if tile > step and all(size % tile for size in failing):
            yield f"{name} is not a multiple of {tile}"

    def _of_choice(self, name: str) -> Iterator[str]:
        case, domain = self._smallest, self._smallest.domains()[name]
        value, goal = getattr(case, name), simplest(case, name)
        if name == "seed" or (name in _COSTLY and value == goal):
            return
        values = domain.levels or (domain.choices if isinstance(domain, Choice) else ())
        # The other sequences contain the plain one, or differ from it by the luck of an autotuner's picks.
        candidates = (goal,) if name == "sequence" else (goal, *values)
        tried = [other for other in dict.fromkeys(candidates) if other != value]
        tried = [other for other in tried if other not in FAR_LAYOUTS and (name, other) != ("strided", "all")]
        passed = [other for other in tried if self._passes(name, other)]
        failing = self._failing(name) - ({"all"} if name == "strided" else set())
        if not (passing := [other for other in passed if other not in failing]):
            return
        if len(failing) <= len(passing):
            shown = [other for other in dict.fromkeys((value, *values, *failing)) if other in failing]
            yield f"{name} is {_either(map(domain.format, shown))}"
        else:
            yield f"{name} is not {_either(map(domain.format, passing))}"


def _differs_only_in(name: str, variant: Case, context: Case) -> bool:
    other = "top_k" if name == "E" else "E"
    return bool(getattr(variant, other) == getattr(context, other))


def _either(words: Iterator[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} or {last}" if most else last
