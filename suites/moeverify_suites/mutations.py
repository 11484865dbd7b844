"""How many small changes to a real kernel's source the default suite catches.

    python -m moeverify_suites.mutations RUN...

Each RUN is the folder of a `moeverify run` on one kernel, which tells the lines that were reached and the cases that
did not fail. A change is caught if one of those cases now fails. Some only make the kernel refuse cases. Someone
must read each survivor, since many change nothing.
"""

import ast
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from moeverify.cases.case import stable_hash
from moeverify.child.requests import Extras
from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.branches import Branch
from moeverify.records.folder import load_run
from moeverify.records.judged import sources_of
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.records.sources import Source
from moeverify.reports.branches import listed_branches, never_reached
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner

_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.Div: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.RShift: ast.LShift,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
}
# Input checks, and what only tells the compiler something, decide no result.
_INERT_CALLS = ("assume", "device_assert", "static_assert", "print")
_LEAST_SECONDS = 10.0


@dataclass(frozen=True)
class Mutant:
    source: Source
    node: ast.expr | ast.stmt
    text: str

    @property
    def name(self) -> str:
        return f"{stable_hash(self.source.name, self.node.lineno, self.node.col_offset, self.text):08x}"

    def __str__(self) -> str:
        place = f"{Path(self.source.name).name}:{self.node.lineno}"
        return f"{self.name} {place}: {ast.unparse(self.node)[:120]}  ->  {self.text[:120]}"

    def file_text(self) -> bytes:
        lines, node = Path(self.source.path).read_bytes().splitlines(keepends=True), self.node
        assert node.end_lineno is not None
        before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
        return before + (f"({self.text})" if isinstance(node, ast.expr) else self.text).encode() + after


def mutants_of(run: Run) -> list[Mutant]:
    """In the lines that were reached, of the packages that hold Triton source. Their order is as good as random."""
    (kernel,), missed, found = run.kernels.values(), never_reached(run.results), set()
    branches = listed_branches(run.results)
    sources = {source for source in sources_of([kernel], run.results) if source.is_python}
    packages = {_package(source) for source in sources if b"triton.jit" in Path(source.path).read_bytes()}
    for source in (source for source in sources if _package(source) in packages - {"moeverify_kernels"}):
        entered = {branch.point for branch in branches if branch.file == source.name and branch.when == branch.CALLED}
        spans = [range(one.point, one.last_line + 1) for one in missed if one.file == source.name and one.point > 0]
        for function in ast.walk(ast.parse(Path(source.path).read_bytes())):
            if isinstance(function, ast.FunctionDef) and function.body[0].lineno in entered:
                names = [argument.arg for argument in function.args.args]
                nodes = (node for statement in function.body for node in _live_nodes(statement, spans))
                found |= {Mutant(source, node, text) for node in nodes for text in _changes(node, names)}
    return sorted(found, key=lambda mutant: mutant.name)


def _package(source: Source) -> str:
    return Path(source.name).parts[0]


def _live_nodes(node: ast.AST, missed: list[range]) -> Iterator[ast.expr | ast.stmt]:
    is_inert = isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in _INERT_CALLS
    if is_inert or isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr | ast.FunctionDef):
        return
    if isinstance(node, ast.expr | ast.stmt):
        if any(node.lineno in span for span in missed):
            return
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _live_nodes(child, missed)


def _changes(node: ast.expr | ast.stmt, parameters: list[str]) -> Iterator[str]:
    changed = deepcopy(node)
    match changed:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) if type(op) in _OPERATORS:
            changed.op = _OPERATORS[type(op)]()
            yield ast.unparse(changed)
        case ast.Compare(ops=[comparison]) if type(comparison) in _OPERATORS:
            changed.ops = [_OPERATORS[type(comparison)]()]
            yield ast.unparse(changed)
        case ast.Constant(value) if type(value) in (int, float):
            yield repr(value + 1)  # type: ignore[operator]
        case ast.AugAssign(target, _, value):
            yield from ("pass", f"{ast.unparse(target)} = {ast.unparse(value)}")
        case ast.Name(name, ast.Load()) if name in parameters:
            # Such as one stride for another.
            yield from [other for other in parameters if other != name and other[:-1] == name[:-1] != ""][:1]
        case ast.Attribute(ast.Name("tl"), "float32" | "int64" as dtype):
            yield "tl.bfloat16" if dtype == "float32" else "tl.int32"
        case ast.Call(ast.Attribute(_, "cdiv"), [size, tile]):
            yield f"({ast.unparse(size)}) // ({ast.unparse(tile)})"
        case ast.Call(keywords=keywords) if any(one.arg == "mask" for one in keywords):
            changed.keywords = [one for one in keywords if one.arg not in ("mask", "other")]
            yield ast.unparse(changed)


def _spec_with(mutant: Mutant, spec: str, folder: Path) -> str:
    """Of the kernel, in a copy of its package that is all links but for the changed file."""
    parts = Path(mutant.source.name).parts
    original, copy = Path(mutant.source.path).parents[len(parts) - 1], folder
    for part, following in pairwise(parts):
        original, copy = original / part, copy / part
        copy.mkdir()
        for entry in original.iterdir():
            if entry.name not in (following, "__pycache__"):
                (copy / entry.name).symlink_to(entry)
    (copy / parts[-1]).write_bytes(mutant.file_text())
    module, _, name = spec.rpartition(":")
    (folder / "mutant.py").write_text(f"from {module} import {name}\n")
    return f"{folder / 'mutant.py'}:{name}"


def _reaching(mutant: Mutant, tried: list[Result], branches: list[Branch]) -> list[Result]:
    """No other case runs the change."""
    name, line = mutant.source.name, mutant.node.lineno
    innermost = max(one.point for one in branches if one.file == name and 0 < one.point <= line <= one.last_line)
    return [result for result in tried if innermost in result.taken.get(name, ())]


def _first_change(mutant: Mutant, spec: str, tried: list[Result], checker: Checker) -> Result | None:
    """The first case that now fails, or else the first that is now refused."""
    refusal = None
    with tempfile.TemporaryDirectory() as folder:
        kernel = checker.describe(_spec_with(mutant, spec, Path(folder)))
        for earlier in tried:
            extras = Extras(causes=(), seconds=_LEAST_SECONDS + 10 * earlier.seconds)
            result = checker.replay(kernel, parse_case(earlier.case), extras=extras)
            if result.status.is_failure:
                return result
            refusal = refusal or (
                result if result.status is Status.UNSUPPORTED and earlier.status is Status.PASSED else None
            )
    return refusal


def main(
    runs: list[Path],
    mutants: Annotated[int, typer.Option(help="How many to try for each kernel.")] = 55,
    cases: Annotated[int | None, typer.Option(help="Give up on one after so many cases.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="The name of one to try.")] = None,
) -> None:
    tally: Counter[str] = Counter()
    with closing(Planner(Conditions(interpret=True))) as planner, closing(planner.checker()) as checker:
        for run in map(load_run, runs):
            (kernel,) = run.kernels.values()
            tried = [result for result in run.results if result.status in (Status.PASSED, Status.UNSUPPORTED)]
            branches = listed_branches(run.results)
            tried.sort(key=lambda result: (not result.judges_kernel, result.seconds > 1, stable_hash(result.case)))
            for mutant in (one for one in mutants_of(run)[:mutants] if not only or one.name in only):
                change = _first_change(mutant, kernel.spec, _reaching(mutant, tried, branches)[:cases], checker)
                tally[outcome := "survived" if not change else "caught" if change.status.is_failure else "refuses"] += 1
                print(outcome, kernel.name, mutant, flush=True)
                # A case that has caught one is likely to catch another.
                tried.sort(key=lambda result: outcome != "caught" or change is None or result.case != change.case)
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.items()), file=sys.stderr)


if __name__ == "__main__":
    typer.run(main)
