"""Evaluating a kernel's source with the compiler's own front end.

Triton is not Python: `and` does not short-circuit, an assigned constant becomes a tensor, and `min` is elementwise.
The stock interpreter runs a kernel as Python nonetheless. Here the compiler's code generator visits every expression
and assignment, over a builder that computes values in place of emitting them. What is left to write is control flow:
where the compiler emits both branches, this takes one.
"""

import ast
from collections.abc import Iterable
from functools import cache, partial
from types import ModuleType
from typing import Any, ClassVar

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError
from triton.runtime import interpreter
from triton.runtime.jit import BoundConstexprFunction, ConstexprFunction, JITFunction

from moeverify.hooks.observer import active_observer
from moeverify.interpreter.source import KernelSource

semantic = tl.semantic.TritonSemantic(interpreter.interpreter_builder)
# Before Triton 3.8, a function that returns a constant returns it as a tensor.
_RETURNS_CONSTANTS = hasattr(CodeGenerator, "decide_return_type")


class NotOneValue(ValueError):
    """A condition, or a loop's bound, has several elements."""


def evaluate(function: Any, arguments: dict[str, Any]) -> Any:
    call = _Call(function, arguments)
    call.visit_compound_statement(call.source.definition.body)
    return call.result


def as_value(value: Any) -> Any:
    """What is not yet a value of the language is a constant."""
    if isinstance(value, tuple | tl.tuple):
        return tuple_like(value, map(as_value, value))
    return value if isinstance(value, tl.core.base_value) else tl.constexpr(value)


def tuple_like(model: Any, items: Iterable[Any]) -> Any:
    """With the field names of `model`, if it has any."""
    values = list(items)
    fields = model.type.fields if isinstance(model, tl.tuple) else getattr(model, "_fields", None)
    return tl.tuple(values, tl.tuple_type([value.type for value in values], fields))


class _Call(CodeGenerator):  # type: ignore[misc]
    """One call of one function, in one program."""

    # Python's own `print` is of more use here than the device's.
    builtin_namespace: ClassVar[dict[str, Any]] = {**CodeGenerator.builtin_namespace, "print": print}

    def __init__(self, function: Any, arguments: dict[str, Any]) -> None:
        # The base's constructor would start an MLIR module. These are the attributes that its other methods read.
        self.jit_fn, self.builder, self.semantic = function, semantic.builder, semantic
        self.gscope, self.lscope = function.get_capture_scope(), dict(arguments)
        self.local_defs: dict[str, Any] = {}
        self.pending_annotations: dict[str, Any] = {}
        self.visiting_arg_default_value = False
        self.dereference_name = self._define_name_lookup()
        self.source = KernelSource.of(function)
        self.file_name, self.begin_line = self.source.file, self.source.first_line - 1

        self.result = tl.constexpr(None) if _RETURNS_CONSTANTS else None
        self._observer = active_observer()
        self._line = 0
        self._has_returned = False
        # The returns that the compiler would have visited, whether or not they are taken.
        self._returns: set[ast.Return] = set()

    def visit(self, node: Any) -> Any:
        if node is None:
            return None
        visitor, has_frame = _visitor_of(node.__class__)
        if not has_frame or node.lineno == self._line:
            return visitor(self, node)
        outer, self._line = self._line, node.lineno
        try:
            return self.source.run_at(node.lineno, self.lscope, partial(visitor, self, node))
        except NotImplementedError as error:
            # The front end rejects some constructs so, and that must not pass for the kernel's refusal of a case.
            raise CompilationError(self.source.text, node, repr(error)).with_traceback(error.__traceback__) from None
        finally:
            self._line = outer

    def visit_Name(self, node: ast.Name) -> Any:
        if type(node.ctx) is ast.Load:
            if node.id in self.lscope:
                return self.lscope[node.id]
            # The full check of a global is slow, and allows all of these.
            if type(found := self.gscope.get(node.id)) in (ModuleType, JITFunction, tl.constexpr):
                return found
        return super().visit_Name(node)

    def visit_Constant(self, node: Any) -> Any:
        if "moeverify_value" not in vars(node):
            node.moeverify_value = super().visit_Constant(node)
        return node.moeverify_value

    def visit_Tuple(self, node: Any) -> Any:
        if "moeverify_value" in vars(node):
            return node.moeverify_value
        value = super().visit_Tuple(node)
        if _only_adds_axes(node):
            node.moeverify_value = value
        return value

    def visit_Expr(self, node: Any) -> None:
        # The base goes through Python's own ast.py, whose frame would be taken for the kernel's.
        node.value._is_unused = True
        self.visit(node.value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit_Assign(_spelt_out(node))

    def visit_compound_statement(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if not self._has_returned:
                self.source.note_line(self._observer, statement.lineno)
                self.visit(statement)
            elif isinstance(statement, ast.Return):
                self._note_returns([statement])
            if isinstance(statement, ast.Return):
                break

    def visit_Return(self, node: ast.Return) -> None:
        if (value := self.visit(node.value)) is not None:
            self.result = as_value(value)
        self._has_returned = True
        self._note_returns([node])

    def _note_returns(self, returns: Iterable[ast.Return]) -> None:
        """A constant stays one only if the function can return nothing else."""
        self._returns.update(returns)
        if self._has_returned and (len(self._returns) > 1 or not _RETURNS_CONSTANTS):
            self.result = _numbers_as_tensors(self.result)

    def visit_If(self, node: ast.If) -> None:
        condition = self.visit(node.test)
        branch = node.body if _is_true(condition) else node.orelse
        self.source.note_line(self._observer, node.lineno, is_skipped=not branch)
        if not isinstance(condition, tl.tensor):
            self.visit_compound_statement(branch)
            return
        self._note_returns(_returns_in(node))
        self._visit_region(branch, keeping=_assigned_in_both_branches(node))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        value = self.visit(node.body if _is_true(condition) else node.orelse)
        return _numbers_as_tensors(value) if isinstance(condition, tl.tensor) else value

    def visit_While(self, node: ast.While) -> None:
        while not self._has_returned and _is_true(self.visit(node.test)):
            self._visit_region(node.body)

    def visit_For(self, node: Any) -> None:
        kind = self.visit(node.iter.func) if isinstance(node.iter, ast.Call) else None
        if kind is not range and kind is not tl.range:
            super().visit_For(node)  # It unrolls a static_range, and rejects anything else.
            return
        loop = tl.range(*map(self.visit, node.iter.args), **dict(map(self.visit, node.iter.keywords)))
        indices, dtype = _indices(loop)
        for index in indices:
            self.set_value(node.target.id, semantic.scalar_constant(index, dtype))
            self._visit_region(node.body)
        # The compiler leaves the variable undefined after its loop, where Python would leave its last value.
        self.set_value(node.target.id, semantic.scalar_constant(dtype.get_int_max_value(), dtype))

    def _visit_region(self, body: list[ast.stmt], keeping: frozenset[str] = frozenset()) -> None:
        """The names that a loop's body or a branch defines end with it, so the next may define them anew."""
        outer = set(self.lscope)
        self.visit_compound_statement(body)
        for name in self.lscope.keys() - outer - keeping:
            del self.lscope[name]

    def call_Function(self, node: ast.AST, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, (ConstexprFunction, BoundConstexprFunction)):
            return tl.constexpr(function(*args, **keywords))  # Triton leaves it bare when it interprets.
        return super().call_Function(node, function, args, keywords)

    def call_JitFunction(self, function: Any, args: Any, kwargs: dict[str, Any], caller_context: Any = None) -> Any:
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return evaluate(function, {name: as_value(value) for name, value in bound.arguments.items()})


@cache
def _visitor_of(kind: type) -> tuple[Any, bool]:
    """With whether such a node gets a frame at its line."""
    return getattr(_Call, f"visit_{kind.__name__}", _Call.generic_visit), issubclass(kind, ast.stmt | ast.Call)


@cache
def _only_adds_axes(node: ast.Tuple) -> bool:
    """As in `x[:, None]`. Only an index can hold a `:`, so no variable ever holds such a tuple."""
    items = set(map(ast.unparse, node.elts))
    return items == {":", "None"}


def _is_true(condition: Any) -> bool:
    if isinstance(condition, tl.condition):
        condition = condition.condition
    if isinstance(condition, tl.tensor):
        return bool(_only_element(semantic.cast(condition, tl.int1)))
    return bool(condition)


def _only_element(tensor: Any) -> int:
    if tensor.handle.data.size != 1:
        raise NotOneValue("a condition or a loop's bound must be one value, and this tensor has several")
    return int(tensor.handle.data.item())


def _indices(loop: Any) -> tuple[range, Any]:
    """With the type of the loop's variable, which is the common type of its bounds."""
    bounds = [semantic.to_tensor(bound) for bound in (loop.start, loop.end, loop.step)]
    if not all(bound.dtype.is_int() for bound in bounds):
        raise TypeError("a loop's bounds and step must be integers")
    start, end, step = map(_only_element, bounds)
    dtype = semantic.integer_promote_impl(bounds[0].dtype, bounds[1].dtype)
    dtype = semantic.integer_promote_impl(dtype, bounds[2].dtype)
    # A compiled loop counts down only if its step is a constant. Otherwise it runs while its variable is below the end.
    if isinstance(loop.step, tl.tensor) and start >= end:
        return range(0), dtype
    return range(start, end, step), dtype


def _numbers_as_tensors(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        return tuple_like(value, map(_numbers_as_tensors, value))
    number = value.value if isinstance(value, tl.constexpr) else value
    return semantic.to_tensor(number) if isinstance(number, int | float) else value


@cache
def _spelt_out(node: ast.AugAssign) -> ast.Assign:
    """The compiler does the same with a deep copy, which is too slow for every turn of a loop."""
    current = ast.parse(ast.unparse(node.target), mode="eval").body
    return ast.Assign([node.target], ast.BinOp(current, node.op, node.value), lineno=node.lineno)


@cache
def _returns_in(node: ast.If) -> list[ast.Return]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Return)]


@cache
def _assigned_in_both_branches(node: ast.If) -> frozenset[str]:
    def assigned(branch: list[ast.stmt]) -> frozenset[str]:
        names = (inner for statement in branch for inner in ast.walk(statement) if isinstance(inner, ast.Name))
        return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))

    return assigned(node.body) & assigned(node.orelse)
