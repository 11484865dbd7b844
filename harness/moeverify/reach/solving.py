"""The sizes that put a condition just on one side of a limit, and make that limit the one which decides it."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from moeverify.cases.case import Case
from moeverify.cases.domains import Size
from moeverify.errors import UsageError
from moeverify.reach.terms import COMPARISONS, LOGIC, NUMBER, Term

# No model comes near these, so a kernel may rightly assume them.
_MOST = {"top_k": 32, "E": 4096}
_LONGEST_SCAN = 2048
_MOST_CHANGES = 4

Sizes = Mapping[str, int]
Demand = tuple[Term, bool]


@dataclass(frozen=True)
class Goal:
    """A comparison within a condition, as the places of the parts that lead to it, and the side that is wanted."""

    path: tuple[int, ...]
    side: bool

    def demands(self, condition: Term) -> list[Demand]:
        """The comparison's own comes first. The others leave the decision to it."""
        others, term = [], condition
        for index in self.path:
            others += [(other, term.op == "and") for at, other in enumerate(term.parts) if at != index]
            term = term.parts[index]
        return [(term, self.side), *others]

    def is_met_in(self, condition: Term) -> bool:
        return all(term.value is None or bool(term.value) == wanted for term, wanted in self.demands(condition))


def goals(condition: Term, path: tuple[int, ...] = ()) -> Iterator[Goal]:
    if condition.op in LOGIC:
        for index, part in enumerate(condition.parts):
            yield from goals(part, (*path, index))
    elif condition.op in COMPARISONS and condition.sizes:
        yield Goal(path, True)
        # Nearly every size differs from a given one.
        if condition.op != "==" or condition.has("%"):
            yield Goal(path, False)


def in_parts(division: Term, count: int) -> Term:
    """From the test of whether a size is at most one part, that of whether it is at most so many."""
    size, part = division.parts
    return Term.of("<=", size, Term.of("*", part, Term(NUMBER, count)))


class Solver:
    """`case` is the one in which the terms had their values. Only the `free` sizes change."""

    def __init__(self, case: Case, free: Collection[str]) -> None:
        self._case, self._free = case, free
        self._start = {name: getattr(case, name) for name, kind in case.domains().items() if isinstance(kind, Size)}

    def cases(self, demands: list[Demand]) -> list[Case]:
        """Those with the fewest changes first, and then the cheapest."""
        found = {}
        for moved in self._moves(*demands[0], self._start):
            for sizes in self._mended(demands, moved, _MOST_CHANGES - 1):
                try:
                    case = self._case.but(**{**sizes, "E": max(sizes["E"], sizes["top_k"])})
                except UsageError:
                    continue
                cost, changes = case.cost(), sum(sizes[name] != self._start[name] for name in sizes)
                found[case] = changes, cost.steps, cost.operand_bytes + cost.output_bytes
        return sorted(found, key=found.__getitem__)

    def _mended(self, demands: list[Demand], sizes: Sizes, changes: int) -> Iterator[Sizes]:
        unmet = next((demand for demand in demands if self._is_unmet(*demand, sizes)), None)
        if unmet is None:
            yield sizes
        elif changes:
            for comparison, wanted in self._culprits(*unmet, sizes):
                for moved in self._moves(comparison, wanted, sizes):
                    yield from self._mended(demands, moved, changes - 1)

    def _culprits(self, term: Term, wanted: bool, sizes: Sizes) -> Iterator[Demand]:
        """Comparisons of which one must change. Where all must, the first stands for them."""
        if term.op in COMPARISONS:
            yield term, wanted
        elif term.op == "not":
            yield from self._culprits(term.parts[0], not wanted, sizes)
        elif term.op in ("and", "or"):
            unmet = [part for part in term.parts if self._is_unmet(part, wanted, sizes)]
            for part in unmet[: 1 if wanted == (term.op == "and") else 2]:
                yield from self._culprits(part, wanted, sizes)

    def _moves(self, comparison: Term, wanted: bool, sizes: Sizes) -> Iterator[Sizes]:
        """For each size that it follows, the value next to its limit."""
        for name in (name for name in comparison.sizes if name in self._free):
            remainder = next((term for term in comparison.walk() if term.op == "%" and name in term.sizes), None)
            values = self._scanned(remainder, name, sizes) if remainder else self._bisected(comparison, name, sizes)
            moves = ({**sizes, name: value} for value in values)
            if moved := next((one for one in moves if self._value(comparison, one) == wanted), None):
                yield moved

    def _bisected(self, comparison: Term, name: str, sizes: Sizes) -> range:
        """The two values between which it changes, if it changes once."""
        values = self._values_of(name)
        ordered = Term.of("<", *comparison.parts) if comparison.op == "==" else comparison
        first = self._value(ordered, {**sizes, name: values[0]})
        at = bisect_left(values, True, key=lambda value: self._value(ordered, {**sizes, name: value}) != first)
        if at < len(values):
            return values[at - 1 : at + 1]
        return values[: comparison.op == "=="]

    def _scanned(self, remainder: Term, name: str, sizes: Sizes) -> Iterator[int]:
        """Upwards from one whole part, so that the remainder follows one, and then downwards."""
        values = self._values_of(name)
        at = bisect_left(values, max([sizes[name], *self._bisected(Term.of("<", *remainder.parts), name, sizes)[1:]]))
        yield from values[at : at + _LONGEST_SCAN]
        yield from values[max(0, at - _LONGEST_SCAN) : at][::-1]

    def _values_of(self, name: str) -> range:
        domain, step = self._case.domains()[name], self._case.step_of(name)
        assert isinstance(domain, Size)
        return range(step, min(domain.most, _MOST.get(name, domain.most)) + 1, step)

    def _is_unmet(self, term: Term, wanted: bool, sizes: Sizes) -> bool:
        return (value := self._value(term, sizes)) is not None and bool(value) != wanted

    def _value(self, term: Term, sizes: Sizes) -> float | None:
        return term.at({name: sizes[name] / self._start[name] for name in term.sizes})
