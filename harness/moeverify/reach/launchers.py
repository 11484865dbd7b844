"""Following a launcher's Python: which lines it runs, and which conditions it meets."""

import ast
import builtins
import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import coverage

from moeverify.reach.branches import lines_of_arcs, tree_of
from moeverify.reach.reading import Conditions, Reader
from moeverify.reach.terms import Term


class LineTracer:
    """One for a process. `libraries` are the folders that it passes over."""

    def __init__(self, libraries: Sequence[str]) -> None:
        omitted = [f"{folder}*" for folder in libraries]
        self._coverage = coverage.Coverage(None, branch=True, config_file=False, include=["*"], omit=omitted)
        self._coverage.set_option("run:disable_warnings", ["no-data-collected", "trace-changed", "no-ctracer"])

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self._coverage.collect():
            yield

    def take_lines(self, is_wanted: Callable[[str], bool]) -> dict[str, set[int]]:
        """By path, those that have run since they were last taken."""
        data = self._coverage.get_data()
        lines = {path: lines_of_arcs(path, data.arcs(path) or ()) for path in data.measured_files() if is_wanted(path)}
        if data.measured_files():  # Data that is still empty cannot be purged.
            data.purge_files(data.measured_files())
        return lines


@contextmanager
def reading_conditions(found: Conditions, is_users_file: Callable[[str], bool]) -> Iterator[None]:
    """coverage.py sees no variables, so this has a trace function of its own."""
    is_wanted = cache(is_users_file)

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if code.co_name == "<module>":
            return None
        if not (is_wanted(code.co_filename) and tree_of(code.co_filename).body):
            found.has_gaps |= _is_without_source(frame, is_wanted)
            return None
        caller = f"{code.co_filename} {frame.f_back and frame.f_back.f_lineno}"
        held: dict[str, Term] = {}
        latest: Sequence[ast.AST] = ()

        def on_line(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal latest
            # A comprehension's line begins before its variable is set.
            if event == "line" or (event == "return" and code.co_name.startswith("<")):
                nodes = _statements(code.co_filename).get(frame.f_lineno, ())
                # Each line of a long statement has an event.
                new, latest = [node for node in nodes if node not in latest or code.co_name.startswith("<")], nodes
                for node in new:
                    if found.has_room_for((node, code, caller)):
                        scope = ChainMap(dict(frame.f_locals), frame.f_globals, vars(builtins))
                        Reader(scope, held, found, caller).statement(node)
            return on_line

        return on_line

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


def _is_without_source(frame: FrameType, is_wanted: Callable[[str], bool]) -> bool:
    """As bytecode is, and a string that was executed. Python makes the methods of records in that way too."""
    path, caller = frame.f_code.co_filename, frame.f_back
    if path.startswith("<frozen") or frame.f_code.co_name.startswith("__") or "_tuple_new" in frame.f_globals:
        return False
    return is_wanted(path) or (path.startswith("<") and caller is not None and is_wanted(caller.f_code.co_filename))


@cache
def _statements(path: str) -> dict[int, list[ast.AST]]:
    """By line, what is read there. The first line of a statement need not run first, or at all."""
    found: defaultdict[int, list[ast.AST]] = defaultdict(list)
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Lambda):
            found[node.body.lineno].append(node)
        elif isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Try):
            inner = (
                node.cases[0].pattern if isinstance(node, ast.Match) else next(iter(getattr(node, "body", ())), None)
            )
            last = max(node.lineno, inner.lineno - 1) if inner else node.end_lineno or node.lineno
            for line in range(node.lineno, last + 1):
                found[line].append(node)
    return found
