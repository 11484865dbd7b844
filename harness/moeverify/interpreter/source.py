"""A kernel's syntax tree, and Python frames that stand for its lines.

A kernel is evaluated from its tree, so Python never runs its code. The frames put its file, line and variables
in tracebacks, stack dumps and the debugger all the same.
"""

import ast
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import triton

from moeverify.hooks import patching
from moeverify.hooks.observer import Observer

_OWN_CODE = (str(Path(triton.__file__).parent), str(Path(__file__).parent), patching.__file__)


class KernelSource:
    def __init__(self, function: Any) -> None:
        self.text: str = function.src
        self.definition: ast.FunctionDef = function.parse().body[0]
        # Code that generates kernels points these attributes at its template. Triton 3.8 has two more of them.
        self.file = getattr(function, "file_name", function.fn.__code__.co_filename)
        decorators = next(index for index, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
        self.first_line = getattr(function, "def_file_line_number", function.starting_line_number + decorators)
        self._lines: dict[int, CodeType] = {}

    @staticmethod
    def of(function: Any) -> "KernelSource":
        source: KernelSource | None = vars(function).get("moeverify_source")
        if source is None or source.text is not function.src:
            source = function.moeverify_source = KernelSource(function)
        return source

    def note_line(self, observer: Observer | None, line: int, is_skipped: bool = False) -> None:
        """`is_skipped`: it is that of an `if` whose condition is false."""
        if observer:
            observer.lines[self.file].add((self.first_line + line - 1) * (-1 if is_skipped else 1))

    def run_at(self, line: int, variables: dict[str, Any], step: Callable[[], Any]) -> Any:
        """Call `step` from a frame at this line of the definition."""
        if line not in self._lines:
            self._lines[line] = self._code_at(self.first_line + line - 1)
        return eval(self._lines[line], {"moeverify_step": step}, variables)

    def _code_at(self, line: int) -> CodeType:
        call = ast.Call(ast.Name("moeverify_step", ast.Load()), [], [])
        for node in (call, call.func):
            node.lineno = node.end_lineno = line
            node.col_offset = node.end_col_offset = -1  # Or a traceback would underline some unrelated columns.
        code = compile(ast.Expression(call), self.file, "eval")
        return code.replace(co_name=self.definition.name, co_qualname=self.definition.name)


def current_line() -> str:
    """The innermost line of the user's kernel that is being evaluated."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_CODE):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}"
