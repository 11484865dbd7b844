"""An expression from a kernel's source, with the numbers that it had in one call."""

import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

# A leaf is a number, which may grow with the case's sizes, or a flag: a test of anything else, such as a dtype.
NUMBER, FLAG = "number", "flag"
COMPARISONS, LOGIC = ("<", "<=", "=="), ("and", "or", "not")

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "abs": abs,
    "ceil": math.ceil,
    "cdiv": lambda size, tile: -(-size // tile),
    "next_power_of_2": lambda size: 1 << (int(size) - 1).bit_length(),
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "not": operator.not_,
}


@dataclass(frozen=True)
class Term:
    op: str
    # None if it is not known, as when it depends on what a Triton kernel loads.
    value: float | None
    parts: tuple["Term", ...] = ()
    # Of a number: for each size that it follows, its relative change over that of the size.
    slopes: tuple[tuple[str, float], ...] = ()

    @staticmethod
    def of(op: str, *parts: "Term") -> "Term":
        value = _applied(op, [part.value for part in parts])
        return UNKNOWN if value is None and op not in LOGIC else Term(op, value, parts)

    @staticmethod
    def from_text(text: str) -> "Term":
        def built(op: str, value: float | None, *parts: list[Any]) -> Term:
            return Term(op, value, tuple(built(*part) for part in parts))

        return built(*json.loads(text))

    def as_text(self) -> str:
        """Without its slopes."""
        return json.dumps(self, default=lambda term: [term.op, term.value, *term.parts])

    def walk(self) -> Iterator["Term"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def has(self, *ops: str) -> bool:
        return any(op in self.shape for op in ops)

    @cached_property
    def shape(self) -> tuple[str, ...]:
        return (self.op, *(op for part in self.parts for op in part.shape))

    @cached_property
    def sizes(self) -> list[str]:
        """Those that it follows."""
        return list(dict.fromkeys(size for term in self.walk() for size, _ in term.slopes))

    def following(self, size: str, ratio: float, other: "Term") -> "Term":
        """With the slopes that `other` shows, which is this term in a case whose `size` is `ratio` times as large."""
        if self.op != NUMBER:
            pairs = zip(self.parts, other.parts, strict=True)
            return replace(self, parts=tuple(mine.following(size, ratio, theirs) for mine, theirs in pairs))
        if not (self.value and other.value) or (growth := other.value / self.value) == 1 or growth < 0:
            return self
        slope = (growth - 1) / (ratio - 1)
        return replace(self, slopes=(*self.slopes, (size, slope if slope > 0 else math.log(growth, ratio))))

    def with_values_of(self, other: "Term") -> "Term":
        parts = (mine.with_values_of(theirs) for mine, theirs in zip(self.parts, other.parts, strict=True))
        return replace(self, value=other.value, parts=tuple(parts))

    def at(self, ratios: Mapping[str, float]) -> float | None:
        """Its value if the sizes were so many times as large. That is exact for products of sizes."""
        if not self.sizes:
            return self.value
        if self.parts:
            return _applied(self.op, [part.at(ratios) for part in self.parts])
        factors = (
            1 + slope * (ratios[size] - 1) if slope > 0 else ratios[size] ** slope for size, slope in self.slopes
        )
        value = math.prod(factors, start=self.value or 0)
        return round(value) if isinstance(self.value, int) else value


UNKNOWN = Term(NUMBER, None)


def _applied(op: str, values: list[float | None]) -> float | None:
    if op in ("and", "or"):
        decisive = op == "or"
        if any(value is not None and bool(value) == decisive for value in values):
            return decisive
        return None if None in values else not decisive
    try:
        value: float | None = None if None in values else _OPERATIONS[op](*values)
    except ArithmeticError:
        return None
    return value
