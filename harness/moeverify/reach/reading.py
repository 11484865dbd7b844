"""Reading the conditions in a statement, from the variables that it is about to run with.

Every part of a condition is read, even one that Python would skip, so that all of its limits show in one call.
"""

import ast
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any

from moeverify.reach.terms import COMPARISONS, FLAG, NUMBER, UNKNOWN, Term

# In a scope, for a variable whose value is not known.
MISSING = object()

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}
# With their operations, and how many arguments those take.
_FUNCTIONS = {
    **{name: (name, 1) for name in ("abs", "ceil", "next_power_of_2")},
    **{name: (name, 2) for name in ("min", "max", "cdiv")},
    "minimum": ("min", 2),
    "maximum": ("max", 2),
}
# Calls that may be made once more without harm.
_PURE = {
    *("all", "any", "bit_length", "bool", "get", "getattr", "int", "isinstance", "keys", "len", "max", "min"),
    *("startswith", "str", "sum", "tuple"),
    *("count_nonzero", "dim", "element_size", "is_contiguous", "is_floating_point", "item", "numel", "size", "stride"),
}
_IMPURE = (ast.Lambda, ast.NamedExpr, ast.comprehension, ast.Await, ast.Yield, ast.YieldFrom, ast.MatMult)
# Of a table that is searched, and of a loop over one.
_MOST_ENTRIES = 24
_MOST_PARTS = 80


@dataclass
class Conditions:
    """Those that one call has met, by their places. A division counts as the test of whether it has a second part."""

    tests: dict[str, Term] = field(default_factory=dict)
    divisions: dict[str, Term] = field(default_factory=dict)
    # False if only their values are needed.
    is_wanted: bool = True
    # Whether the call ran Python whose source cannot be read.
    has_gaps: bool = False
    _turns: Counter[object] = field(default_factory=Counter)

    def has_room_for(self, statement: object) -> bool:
        """Only a loop's first turns are read."""
        self._turns[statement] += 1
        return self._turns[statement] <= _MOST_ENTRIES


@dataclass
class Reader:
    scope: Mapping[str, Any]
    # How variables got their values, so that a condition which is computed in steps is read whole.
    held: dict[str, Term]
    found: Conditions
    # The file, and the line from which this function was called.
    caller: str

    def statement(self, node: ast.AST) -> None:
        """Of a compound statement, only the header."""
        match node:
            case ast.If(test) | ast.While(test) | ast.Assert(test):
                self.test(test)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self.held[name] = self.term(value)
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                self._hold(names, list(map(self.term, values)))
            case ast.Assign([ast.Tuple([_, _] as names)], ast.Call(ast.Name("divmod"), [size, part]) as call):
                parts = self.term(size), self.term(part)
                self._divided(call, *parts)
                self._hold(names, [Term.of(op, *parts) for op in ("//", "%")])
            case ast.Match(subject, cases):
                for pattern in (inner for case in cases for inner in _alternatives(case.pattern)):
                    if (matched := _matched(pattern)) is not None:
                        self._note(self.found.tests, pattern, self._equality(subject, self.value(matched)))
            case _:
                self._search(node)

    def test(self, node: ast.expr) -> Term:
        return self._note(self.found.tests, node, self._truth(node))

    def term(self, node: ast.expr) -> Term:
        match node:
            case ast.Name(name):
                now, held = _leaf(self.value(node)), self.held.get(name, UNKNOWN)
                return held if held.value == now.value and len(held.shape) < _MOST_PARTS else now
            case ast.Compare() | ast.UnaryOp(ast.Not()):
                return self.test(node)
            case ast.BoolOp():  # Its value may be one of its operands, as in `tile or 64`.
                joined, value = self.test(node), self.value(node)
                return joined if isinstance(value, bool) else _leaf(value)
            case ast.IfExp(test, body, orelse):
                taken = self.test(test).value
                return UNKNOWN if taken is None else self.term(body if taken else orelse)
            case ast.UnaryOp(ast.USub(), operand):
                return Term.of("-", _leaf(0), self.term(operand))
            case ast.BinOp(left, op, right) if type(op) in (*_ARITHMETIC, ast.RShift, ast.BitAnd, ast.BitOr):
                return self._binary(node, self.term(left), self.term(right))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
                if (term := self._call(node, name, arguments)) is not None:
                    return term
            case ast.Subscript(table, key):
                self._look_up(node, table, key)
        self._search(node)
        return _leaf(self.value(node))

    def value(self, node: ast.expr) -> Any:
        """MISSING, unless it can be had without side effects."""
        code, names = _compiled(node)
        variables = {name: _unwrapped(self.scope.get(name, MISSING)) for name in names}
        if code is None or any(value is MISSING for value in variables.values()):
            return MISSING
        try:
            return _unwrapped(eval(code, variables))
        except Exception:
            return MISSING

    def _hold(self, names: list[ast.expr], terms: list[Term]) -> None:
        self.held |= {name.id: term for name, term in zip(names, terms, strict=True) if isinstance(name, ast.Name)}

    def _search(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr) and not isinstance(child, ast.Name | ast.Constant | ast.Attribute):
                self.term(child)
            elif isinstance(child, ast.keyword | ast.comprehension | ast.withitem):
                self._search(child)

    def _truth(self, node: ast.expr) -> Term:
        match node:
            case ast.BoolOp(op, values):
                return Term.of("and" if isinstance(op, ast.And) else "or", *map(self._truth, values))
            case ast.UnaryOp(ast.Not(), operand):
                return Term.of("not", self._truth(operand))
            case ast.Compare(left, ops, rights):
                return Term.of("and", *map(self._comparison, (left, *rights), ops, rights))
        term = self.term(node)
        if isinstance(term.value, bool):
            return term
        return _flag(self.value(node)) if term.value is None else Term.of("not", Term.of("==", term, _leaf(0)))

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Term:
        if isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            sides = (left, right) if isinstance(op, ast.Lt | ast.LtE) else (right, left)
            return Term.of("<" if isinstance(op, ast.Lt | ast.Gt) else "<=", *map(self.term, sides))
        if isinstance(op, ast.In | ast.NotIn):
            term = self._membership(left, self.value(right))
        elif isinstance(op, ast.Is | ast.IsNot):
            first, second = self.value(left), self.value(right)
            term = UNKNOWN if first is MISSING or second is MISSING else _flag(first is second)
        elif isinstance(self.value(left), tuple):
            term = self._equality(left, self.value(right), right)
        else:
            term = Term.of("==", self.term(left), self.term(right))
            term = self._equality(left, self.value(right)) if term.value is None else term
        return Term.of("not", term) if isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot) else term

    def _equality(self, node: ast.expr, other: object, other_node: ast.expr | None = None) -> Term:
        return _equal(self._terms(node), self._terms(other_node) if other_node else other)

    def _terms(self, node: ast.expr) -> Any:
        """Its value, with terms for the numbers in it."""
        if isinstance(node, ast.Tuple):
            return tuple(map(self._terms, node.elts))
        return term if (term := self.term(node)).value is not None else self.value(node)

    def _membership(self, key: ast.expr, table: object) -> Term:
        if isinstance(table, range) and table.step == 1:
            size = self.term(key)
            return Term.of("and", Term.of("<=", _leaf(table.start), size), Term.of("<", size, _leaf(table.stop)))
        if not isinstance(table, Collection) or isinstance(table, str) or hasattr(table, "dtype"):
            return UNKNOWN
        terms = self._terms(key)
        entries = [_equal(terms, entry) for entry in sorted(table, key=repr)]
        return Term.of("or", *entries[:_MOST_ENTRIES], *(e for e in entries[_MOST_ENTRIES:] if e.value is not False))

    def _look_up(self, node: ast.expr, table: ast.expr, key: ast.expr) -> None:
        if isinstance(found := self.value(table), Mapping) and not isinstance(self.value(key), str):
            self._note(self.found.tests, node, self._membership(key, found))

    def _binary(self, node: ast.BinOp, left: Term, right: Term) -> Term:
        op, mask = _ARITHMETIC.get(type(node.op)), right.value
        if isinstance(node.op, ast.BitAnd | ast.BitOr) and bool in (type(left.value), type(right.value)):
            joined = Term.of("and" if isinstance(node.op, ast.BitAnd) else "or", left, right)
            return UNKNOWN if None in (left.value, right.value) else self._note(self.found.tests, node, joined)
        if isinstance(node.op, ast.RShift) and isinstance(mask, int) and 0 <= mask < 64:
            op, right = "//", _leaf(1 << mask)
        elif isinstance(node.op, ast.BitAnd) and isinstance(mask, int) and mask > 0 and not mask & (mask + 1):
            op, right = "%", Term.of("+", right, _leaf(1))
        if op in ("/", "//", "%"):
            self._divided(node, left, right)
        return Term.of(op, left, right) if op else _leaf(self.value(node))

    def _call(self, node: ast.Call, name: str, arguments: list[ast.expr]) -> Term | None:
        """None for one that is not arithmetic."""
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        if name in _FUNCTIONS and len(arguments) == _FUNCTIONS[name][1] and not node.keywords:
            op, parts = _FUNCTIONS[name][0], list(map(self.term, arguments))
            if op == "cdiv":
                self._divided(node, *parts)
            elif len(parts) == 2:
                self._note(self.found.tests, node, Term.of("<=", *parts))
            return Term.of(op, *parts)
        if name == "range" and len(arguments) == 3:
            start, stop, step = map(self.term, arguments)
            self._divided(node, Term.of("-", stop, start), step)
        elif name == "split" and owner and arguments:
            rows = self.value(owner if len(arguments) == 1 else arguments[0])
            self._divided(node, _leaf(next(iter(getattr(rows, "shape", ())), None)), self.term(arguments[-1]))
        elif name == "get" and owner and arguments:
            self._look_up(node, owner, arguments[0])
        return None

    def _divided(self, node: ast.expr, size: Term, part: Term) -> None:
        self._note(self.found.divisions, node, Term.of("<=", Term.of("abs", size), part))

    def _note(self, found: dict[str, Term], node: ast.expr | ast.pattern, term: Term) -> Term:
        """With other flags it is another condition, since they decide which of its limits count."""
        if self.found.is_wanted and term.has(FLAG, *COMPARISONS):
            flags = "".join(str(int(part.value or 0)) for part in term.walk() if part.op == FLAG)
            place = f"{self.caller} {node.lineno}:{node.col_offset}:{node.end_col_offset} {flags}"
            turns = (f"{place} {turn}" for turn in range(_MOST_ENTRIES))
            if free := next((turn for turn in turns if found.get(turn, term) == term), None):
                found[free] = term
        return term


def _unwrapped(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value


def _leaf(value: Any) -> Term:
    if isinstance(value, Term):
        return value
    if hasattr(value, "dtype") and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool):
        return Term(FLAG, value)
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return Term(NUMBER, value) if is_number else UNKNOWN


def _flag(value: object) -> Term:
    return Term(FLAG, bool(value)) if isinstance(value, bool | str | list | tuple | dict | None) else UNKNOWN


def _equal(first: Any, second: Any) -> Term:
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return Term.of("and", *map(_equal, first, second))
    if (term := Term.of("==", _leaf(first), _leaf(second))).value is not None:
        return term
    if any(side is MISSING or hasattr(side, "shape") for side in (first, second)):
        return UNKNOWN
    return _flag(first == second)


@cache
def _compiled(node: ast.expr) -> tuple[CodeType | None, list[str]]:
    """With the names that it reads."""

    def is_pure(inner: ast.AST) -> bool:
        if isinstance(inner, ast.Call):
            return getattr(inner.func, "attr", getattr(inner.func, "id", None)) in _PURE
        return not isinstance(inner, _IMPURE) and not isinstance(getattr(inner, "ctx", None), ast.Store | ast.Del)

    nodes = list(ast.walk(node))
    if isinstance(node, ast.Starred | ast.Slice | ast.FormattedValue) or not all(map(is_pure, nodes)):
        return None, []
    names = [inner.id for inner in nodes if isinstance(inner, ast.Name)]
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<condition>", "eval"), names


def _alternatives(pattern: ast.pattern) -> list[ast.pattern]:
    return pattern.patterns if isinstance(pattern, ast.MatchOr) else [pattern]


def _matched(pattern: ast.pattern) -> ast.expr | None:
    """The one value that it matches, if there is only one."""
    if isinstance(pattern, ast.MatchValue):
        return pattern.value
    items = list(map(_matched, pattern.patterns)) if isinstance(pattern, ast.MatchSequence) else [None]
    return None if None in items else ast.Tuple(list(filter(None, items)), ast.Load())
