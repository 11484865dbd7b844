"""The search for a smaller case. It knows of an op only what its fields say of themselves."""

from collections.abc import Callable, Collection, Iterator
from itertools import takewhile
from typing import Any

from moeverify.cases.case import Case
from moeverify.cases.domains import Choice, Integer, Size
from moeverify.errors import UsageError

# Nearly every fault shows at these sizes, so they are tried first, all at once.
_ROOMY = {"T": 8, "E": 4, "top_k": 2}
_OTHER_DRAWS = (*(("seed", seed) for seed in range(4)), ("routing", "hot"), ("routing", "single"))


def changed(case: Case, **changes: Any) -> Case | None:
    """With whatever else must give way. None if there is no such case, or if it would test nothing."""
    if "E" in changes and "top_k" not in changes:
        changes["top_k"] = min(case.top_k, changes["E"])
    elif "top_k" in changes and "E" not in changes:
        changes["E"] = max(case.E, changes["top_k"])
    if changes.get("layout") == "contiguous":
        changes["strided"] = "all"
    try:
        found = case.but(**changes)
    except UsageError:
        return None
    return found if found.is_meaningful() or not case.is_meaningful() else None


def widened(case: Case, width: int) -> Case:
    """With no dimension below `width`."""
    return changed(case, **{name: width for name in case.dimensions() if getattr(case, name) < width}) or case


def size_names(case: Case) -> list[str]:
    return ["T", "E", "top_k", *case.dimensions()]


def simplest(case: Case, name: str) -> Any:
    """The value that makes an id shortest, or its data plainest."""
    domain = case.domains()[name]
    return domain.choices[0] if isinstance(domain, Choice) and domain.always_printed else getattr(type(case), name)


class CaseSearch:
    """`best` is always a case that `accepts` took, so the search may be cut short at any moment."""

    def __init__(self, start: Case, accepts: Callable[[Case], bool], improved: Callable[[Case], None]) -> None:
        self.best, self._accepts, self._improved = start, accepts, improved

    def run(self, pinned: Collection[str] = ()) -> None:
        names = [
            name
            for name in self.best.domains()
            if name not in (*size_names(self.best), *self.best.declared_fields(), *pinned)
        ]
        self._leap(names)
        self.attempt(**dict.fromkeys(("T", "E"), 1))
        thorough = True
        while True:
            before = self.best
            self._simplify(names)
            for name in ("T", "E", "top_k"):
                self._lower(name, thorough)
            # Fewer experts get more routes each. Once the output is small, fewer tokens could pass by luck.
            if thorough and (self.best.E, self.best.top_k) != (before.E, before.top_k):
                self._simplify(names)
                self._lower("T", thorough)
            for name in self.best.dimensions():
                self._lower(name, thorough)
            if self.best == before and not self._lower_with_other_draws():
                return
            thorough = False

    def attempt(self, **changes: Any) -> bool:
        candidate = changed(self.best, **changes)
        if candidate is None or candidate == self.best or not self._accepts(candidate):
            return False
        self.best = candidate
        self._improved(candidate)
        return True

    def _leap(self, names: list[str]) -> None:
        """Large cases are slow, so most of the way is best made in one step."""
        case = self.best
        caps = {name: _ROOMY.get(name, getattr(type(case), name)) for name in size_names(case)}
        small = {name: cap for name, cap in caps.items() if getattr(case, name) > cap}
        plain = {name: simplest(case, name) for name in names if name != "data"}
        if self.attempt(**small, **plain) or self.attempt(**small):
            return
        dimensions = {name: small[name] for name in case.dimensions() if name in small}
        for kept in small:
            if self.attempt(**{name: cap for name, cap in small.items() if name != kept}):
                return
        self.attempt(**dimensions)

    def _simplify(self, names: list[str]) -> None:
        for name in names:
            for value in self._simpler(name):
                if self.attempt(**{name: value}):
                    break

    def _simpler(self, name: str) -> Iterator[Any]:
        domain, value, goal = self.best.domains()[name], getattr(self.best, name), simplest(self.best, name)
        if name == "strided":  # One strided tensor says more than all of them.
            assert isinstance(domain, Choice)
            yield from domain.choices[1:] if value == "all" and self.best.layout != "contiguous" else ()
        elif value != goal:
            yield goal
            if isinstance(domain, Choice):
                yield from takewhile(lambda choice: choice != value, domain.choices)
            elif isinstance(domain, Integer) and name != "seed":
                yield domain.step

    def _lower(self, name: str, thorough: bool) -> None:
        """From below, because small cases are quick, and because a fault at a ragged edge is not monotonic."""
        domain, value = self.best.domains()[name], getattr(self.best, name)
        assert isinstance(domain, Size)
        step = self.best.step_of(name)
        rungs = rungs_below(self.best, name)
        if not thorough:
            rungs = [size for size in dict.fromkeys([*rungs[:3], value - step]) if domain.least <= size < value]
        passes = (domain.least - 1) // step * step
        for size in rungs:
            if self.attempt(**{name: size}):
                break
            passes = size
        if not thorough and getattr(self.best, name) == value - step:
            self._lower(name, thorough=True)
            return
        while (fails := getattr(self.best, name)) - passes > step:
            middle = (passes + fails) // (2 * step) * step
            if not self.attempt(**{name: middle}):
                passes = middle

    def _lower_with_other_draws(self) -> bool:
        """Fewer tokens or experts may have passed by luck of the routing or the data."""
        for name, cap in _ROOMY.items():
            value = getattr(self.best, name)
            sizes = [size for size in dict.fromkeys((1, 2, cap, value // 2, value - 1)) if 0 < size < value]
            for size in sizes if value > cap else sizes[:1]:
                if any(self.attempt(**{name: size, field: draw}) for field, draw in _OTHER_DRAWS):
                    return True
        # Sparse data may have had no term in the part of a shorter sum that the kernel gets wrong.
        return self.best.data == "exact" and any(
            self.attempt(**{name: size, "data": "rounding"})
            for name in self.best.dimensions()
            for size in rungs_below(self.best, name)
        )


def rungs_below(case: Case, name: str) -> list[int]:
    domain = case.domains()[name]
    assert isinstance(domain, Size)
    return [size for size in _rungs(domain, case.step_of(name)) if size < getattr(case, name)]


def _rungs(domain: Size, step: int) -> list[int]:
    """The least sizes, then each power of two and the size just past it."""
    units = {0, 3, *(power + past for power in (1 << bits for bits in range(25)) for past in (0, 1))}
    return [unit * step for unit in sorted(units) if unit * step >= domain.least]
