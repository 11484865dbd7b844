"""The branches of a file of Python or Triton source, and which of them some lines show to have been taken.

Lines are positive. The line of an `if` whose condition was false, and which has no `else`, is given negated.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator, Set
from functools import cache

from moeverify.records.branches import Branch

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LONGEST_CONDITION = 100


@cache
def tree_of(path: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):  # Code may be compiled under the name of a template.
        return ast.Module([], [])


def branches_reached(path: str, name: str, lines: Set[int]) -> tuple[list[Branch], list[int]]:
    """The branches of the functions that were entered, and the points of those that were taken."""

    def is_taken(branch: Branch) -> bool:
        span = range(branch.point, branch.last_line + 1) if branch.point > 0 else [branch.point]
        return not lines.isdisjoint(span)

    entered = [branch for function in _functions(path, name) if is_taken(function[0]) for branch in function]
    return entered, [branch.point for branch in entered if is_taken(branch)]


def lines_of_arcs(path: str, arcs: Iterable[tuple[int, int]]) -> set[int]:
    """From pairs of lines that ran one after the other, as coverage.py gives them."""
    lines, headers = set(), _headers_of_ifs(path)
    for start, end in arcs:
        lines |= {line for line in (start, end) if line > 0}
        if (node := headers.get(start)) and not node.lineno <= end <= (node.end_lineno or 0):
            lines.add(-node.lineno)
    return lines


@cache
def _headers_of_ifs(path: str) -> dict[int, ast.If]:
    ifs = (node for node in ast.walk(tree_of(path)) if isinstance(node, ast.If))
    return {line: node for node in ifs for line in range(node.lineno, node.body[0].lineno)}


@cache
def _functions(path: str, name: str) -> list[list[Branch]]:
    """Each function's branches. The first is its whole body."""
    found = []
    for node in ast.walk(tree_of(path)):
        if isinstance(node, _FUNCTIONS) and node.body[0].lineno > node.lineno:
            ways = [(*_span(node.body), Branch.CALLED), *_ways(path, node.body)]
            found.append([Branch(name, first, last, node.name, words) for first, last, words in ways])
    return found


def _ways(path: str, statements: list[ast.stmt]) -> Iterator[tuple[int, int, str]]:
    """A block that only raises is left out, since that is how a kernel refuses, and so is one that is excluded."""
    for node in statements:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) or "pragma: no cover" in linecache.getline(path, node.lineno):
            continue
        for block, words in _blocks(node):
            if not block:
                yield -node.lineno, node.lineno, words
            elif not isinstance(block[-1], ast.Raise) and block[0].lineno > node.lineno:
                if words and not _is_elif(node, block):
                    yield *_span(block), words
                yield from _ways(path, block)


def _blocks(node: ast.stmt) -> Iterator[tuple[list[ast.stmt], str]]:
    """With when each runs, unless it always does. An empty one is a missing `else`."""
    match node:
        case ast.If(test, body, orelse) if body[0].lineno > node.lineno:
            yield from ((body, f"`{_text(test)}` is true"), (orelse, f"`{_text(test)}` is false"))
        case ast.While(test, body):
            yield body, f"`{_text(test)}` is true"
        case ast.For(_, items, body):
            yield body, f"`{_text(items)}` is not empty"
        case ast.Match(subject, cases):
            yield from ((case.body, f"`{_text(subject)}` matches `{_text(case.pattern)}`") for case in cases)
        case ast.Try(body, handlers):
            yield body, ""
            yield from ((one.body, f"`{_text(one.type or ast.Name('BaseException'))}` is raised") for one in handlers)
        case ast.With(_, body):
            yield body, ""


def _is_elif(node: ast.stmt, block: list[ast.stmt]) -> bool:
    return isinstance(block[0], ast.If) and block[0].col_offset == node.col_offset


def _span(block: list[ast.stmt]) -> tuple[int, int]:
    return block[0].lineno, block[-1].end_lineno or block[-1].lineno


def _text(node: ast.AST) -> str:
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST_CONDITION else f"{text[:_LONGEST_CONDITION]}..."
