"""A small set of cases in which every two levels of every two fields meet."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moeverify.cases.case import Case
from moeverify.errors import UsageError

# Two large sizes meet in some case, but there is no need for all of them to meet in one.
_AFFORDABLE_STEPS = 80

Pair = frozenset[tuple[str, Any]]


def levels_of(case_type: type[Case]) -> dict[str, Sequence[Any]]:
    return {name: domain.levels for name, domain in case_type.domains().items() if domain.levels}


def pairs_in(case: Case, names: Sequence[str]) -> set[Pair]:
    return set(map(frozenset, itertools.combinations(((name, getattr(case, name)) for name in names), 2)))


def pairwise(base: Case, levels: Mapping[str, Sequence[Any]], involving: str | None = None) -> Iterator[Case]:
    """Greedy, and with no randomness. With `involving`, only the pairs with that field are covered.

    A pair that no meaningful case can hold, such as top_k=6 with E=3, is left out.
    """
    names = list(levels)
    wanted = [
        ((first, a), (second, b))
        for first, second in itertools.combinations(sorted(names, key=lambda name: -len(levels[name])), 2)
        if involving in (None, first, second)
        for a in levels[first]
        for b in levels[second]
    ]
    missing: set[Pair] = set(map(frozenset, wanted))
    off_level = [name for name in names if getattr(base, name) not in levels[name]]
    start = base.but(**{name: levels[name][(len(levels[name]) - 1) // 2] for name in off_level})
    for turn, pair in enumerate(wanted):
        if frozenset(pair) in missing and (case := nearest_holding(start, dict(pair), levels)):
            case = _improved(case, [name for name in names if name not in dict(pair)], levels, missing, turn)
            missing -= pairs_in(case, names)
            yield case


def meaningful(case: Case, **changes: Any) -> Case | None:
    try:
        changed = case.but(**changes)
    except UsageError:
        return None
    return changed if changed.is_meaningful() else None


def nearest_holding(start: Case, fixed: dict[str, Any], levels: Mapping[str, Sequence[Any]]) -> Case | None:
    """A case with these values, changing as few other fields as it takes."""
    others = [(name, level) for name in levels if name not in fixed for level in levels[name]]
    for count in range(3):
        for changes in itertools.combinations(others, count):
            if case := meaningful(start, **dict(changes), **fixed):
                return case
    return None


def _improved(case: Case, free: list[str], levels: Mapping[str, Sequence[Any]], missing: set[Pair], turn: int) -> Case:
    def gain(name: str, level: Any) -> int:
        return sum(frozenset(((name, level), (other, getattr(case, other)))) in missing for other in levels)

    for name in free * 2:
        # Ties go to a different level each time, which spreads the cases over the triples too.
        shift = turn % len(levels[name])
        rotated = [*levels[name][shift:], *levels[name][:shift]]
        ranked = sorted(rotated, key=lambda level: -gain(name, level))
        most_steps = max(_AFFORDABLE_STEPS, case.cost().steps)
        candidates = filter(None, (meaningful(case, **{name: level}) for level in ranked))
        case = next(candidate for candidate in candidates if candidate.cost().steps <= most_steps)
    return case
