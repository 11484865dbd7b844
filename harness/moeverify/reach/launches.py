"""Following a Triton launch through its source, from its arguments alone.

Sizes, strides and constants are known, and whatever is loaded or depends on the program is not. Where a condition is
not known, both of its branches count as taken. So a branch that this passes over was certainly not run.
"""

import ast
import builtins
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from triton.runtime.jit import JITFunction

from moeverify.hooks.observer import Observer
from moeverify.interpreter.source import KernelSource
from moeverify.reach.reading import MISSING, Conditions, Reader
from moeverify.reach.terms import UNKNOWN, Term

_DEEPEST_CALL = 8


class _Pointer:
    """Stands for a tensor, of which only that it is not None is known."""

    shape = None


@dataclass
class LaunchReader:
    observer: Observer
    found: Conditions
    is_users_file: Callable[[str], bool]
    # The text of a `static_assert` that is false.
    false_assertion: str = ""

    def launch(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        given = {**dict(zip(function.arg_names, args, strict=False)), **kwargs}
        self.call(function, {name: _as_known(value) for name, value in given.items()}, "", depth=0)

    def call(self, function: Any, arguments: Mapping[str, Any], caller: str, depth: int) -> None:
        source = KernelSource.of(function)
        if depth <= _DEEPEST_CALL and self.is_users_file(source.file):
            parameters = function.signature.parameters.values()
            defaults = {one.name: MISSING if one.default is one.empty else one.default for one in parameters}
            variables = {name: arguments.get(name, default) for name, default in defaults.items()}
            scope = ChainMap(variables, function.get_capture_scope(), vars(builtins))
            reader = Reader(scope, {}, self.found, f"{source.file} {source.first_line} {caller}")
            _Body(self, source, variables, reader, depth).block(source.definition.body)


@dataclass
class _Body:
    launch: LaunchReader
    source: KernelSource
    variables: dict[str, Any]
    reader: Reader
    depth: int

    def block(self, statements: list[ast.stmt]) -> bool:
        """Whether it certainly returns."""
        return any(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        self.source.note_line(self.launch.observer, node.lineno)
        for call in _calls_in_header(node):
            self._call(call)
        match node:
            case ast.If():
                return self._branches(node)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self.reader.held[name], self.variables[name] = self._evaluated(value)
            case ast.For() | ast.While() | ast.With():
                self._forget(node)
                self.reader.statement(node)
                self.block(node.body)
                self._forget(node)
            case _:
                self.reader.statement(node)
                self._forget(node)
        return isinstance(node, ast.Return)

    def _branches(self, node: ast.If) -> bool:
        taken = self.reader.test(node.test).value
        if not (taken or node.orelse):
            self.source.note_line(self.launch.observer, node.lineno, is_skipped=True)
        if taken is not None:
            return self.block(node.body if taken else node.orelse)
        returns = []
        for branch in (node.body, node.orelse):
            self._forget(node)
            returns.append(self.block(branch))
        self._forget(node)
        return all(returns)

    def _call(self, node: ast.Call) -> None:
        if getattr(node.func, "attr", None) == "static_assert" and node.args:
            if self.reader.test(node.args[0]).value is False:
                self.launch.false_assertion = ast.unparse(node)
        elif isinstance(function := self.reader.value(node.func), JITFunction):
            # Past a starred argument, it is not known which is which.
            plain = next((at for at, one in enumerate(node.args) if isinstance(one, ast.Starred)), len(node.args))
            nodes = {
                **dict(zip(function.arg_names, node.args[:plain], strict=False)),
                **{k.arg: k.value for k in node.keywords},
            }
            arguments = dict.fromkeys(function.arg_names if plain < len(node.args) else (), MISSING)
            arguments |= {name: self._evaluated(value)[1] for name, value in nodes.items() if name}
            self.launch.call(function, arguments, str(node.lineno), self.depth + 1)

    def _evaluated(self, node: ast.expr) -> tuple[Term, Any]:
        term = self.reader.term(node)
        return (UNKNOWN, self.reader.value(node)) if term.value is None else (term, term.value)

    def _forget(self, node: ast.stmt) -> None:
        """What it may assign."""
        for name in _assigned_in(node):
            self.variables[name] = MISSING
            self.reader.held.pop(name, None)


@cache
def _assigned_in(node: ast.stmt) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store)}


@cache
def _calls_in_header(node: ast.stmt) -> list[ast.Call]:
    headers = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.withitem))
    return [inner for header in headers for inner in ast.walk(header) if isinstance(inner, ast.Call)]


def _as_known(value: Any) -> Any:
    if hasattr(value, "data_ptr") or hasattr(value, "block_shape"):
        return _Pointer()
    return MISSING if isinstance(value, tuple) else value
