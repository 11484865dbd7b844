"""Remembering what Triton works out anew at every operation. Describing a result costs more than computing it."""

import inspect
import operator
import struct
from dataclasses import dataclass
from functools import cache, partial, wraps
from types import MethodType, SimpleNamespace
from typing import Any

import triton.language as tl
from triton.compiler import code_generator
from triton.runtime import interpreter

from moeverify.architectures import Architecture
from moeverify.hooks.patching import wraps_attribute

# What these ask of the builder depends only on their operands' types and on their constants.
_REFLECTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_OPERATORS = (
    *(f"__{side}{name}__" for name in (*_REFLECTED, *_COMPARISONS) for side in ("", "r")),
    *("__neg__", "__invert__", "__getitem__", "to"),
)
# A recipe may hold a whole tile of some constant, and a long run meets ever more constants.
_MOST_RECIPES = 512


def install(architecture: Architecture) -> None:
    _remember_storage_types()
    _remember_block_types()
    _remember_shapes()
    _remember_signatures()
    for name in _OPERATORS:
        setattr(tl.tensor, name, _by_recipe(getattr(tl.tensor, name)))


def _remember_storage_types() -> None:
    known: dict[str, Any] = {}

    @wraps_attribute(interpreter, "_get_np_dtype")
    def storage_type(original: Any, dtype: Any) -> Any:
        name = dtype.scalar.name
        return known[name] if name in known else known.setdefault(name, original(dtype))


def _remember_block_types() -> None:
    original = tl.block_type.__init__
    known: dict[tuple[Any, ...], dict[str, Any]] = {}

    def describe(self: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *map(operator.index, shape))
        if key not in known:
            original(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key], element_ty=element_ty)

    tl.block_type.__init__ = describe


def _remember_shapes() -> None:
    original = tl.tensor.__init__
    known: dict[str, dict[str, Any]] = {}

    def describe(self: Any, handle: Any, type: Any) -> None:
        if type.name not in known:
            original(self, handle, type)
            known[type.name] = {**vars(self), "handle": None}
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = describe


def _remember_signatures() -> None:
    """The front end reads a method's signature at every call, only to see whether it names `_semantic`."""
    of_function = cache(inspect.signature)

    def signature(function: Any) -> inspect.Signature:
        return of_function(function.__func__ if isinstance(function, MethodType) else function)

    code_generator.inspect = SimpleNamespace(**{**vars(inspect), "signature": signature})


@dataclass
class _Place:
    """Stands for a handle, by its place among a recipe's values."""

    index: int


class _Recipe:
    """The builder's calls for one operation. The front end checks, promotes and broadcasts once, to write it down."""

    def __init__(self, method: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._builder = interpreter.interpreter_builder
        # The builder's method, the places of its arguments, and the place of its result.
        self._steps: list[tuple[str, list[int], int]] = []
        self._inputs = [index for index, value in enumerate(arguments) if type(value) is tl.tensor]
        self._values: list[Any] = [None] * len(self._inputs)
        stand_ins = list(arguments)
        for place, index in enumerate(self._inputs):
            stand_ins[index] = tl.tensor(_Place(place), arguments[index].type)
        result = method(*stand_ins, **named, _semantic=tl.semantic.TritonSemantic(self))
        self._result, self._type = self._place_of(result.handle), result.type

    def __getattr__(self, name: str) -> Any:
        """While it is written, the recipe stands for the builder."""
        member = getattr(self._builder, name)
        return partial(self._note, name) if callable(member) else member

    def _note(self, name: str, *arguments: Any) -> Any:
        """What needs no operand, such as a tile of a constant, is computed now and kept."""
        if not any(isinstance(argument, _Place) for argument in arguments):
            return getattr(self._builder, name)(*arguments)
        self._steps.append((name, [*map(self._place_of, arguments)], place := self._place_of(None)))
        return _Place(place)

    def _place_of(self, value: Any) -> int:
        if isinstance(value, _Place):
            return value.index
        self._values.append(value)
        return len(self._values) - 1

    def follow(self, arguments: tuple[Any, ...]) -> Any:
        values = self._values.copy()
        for place, index in enumerate(self._inputs):
            values[place] = arguments[index].handle
        for name, places, result in self._steps:
            values[result] = getattr(self._builder, name)(*map(values.__getitem__, places))
        return tl.tensor(values[self._result], self._type)


class _NoKey(Exception):
    pass


def _key(value: Any) -> Any:
    """All that the front end can know of a value."""
    kind = type(value)
    if kind is tl.tensor:
        return value.type.name
    if kind is tl.constexpr:
        return kind, _constant_key(value.value)
    if kind is int or kind is bool or kind is str or value is None:
        return kind, value
    if kind is float:
        return kind, struct.pack("d", value)  # The two zeros are equal, and a NaN is not equal to itself.
    if kind is tl.dtype:
        return kind, value.name
    if kind is tl.slice:
        return kind, _constant_key(value.start), _constant_key(value.stop), _constant_key(value.step)
    if kind is tl.tuple:
        return kind, *map(_constant_key, value.values)
    raise _NoKey


def _constant_key(value: Any) -> Any:
    if type(value) is tl.tensor:
        raise _NoKey
    return _key(value)


def _by_recipe(method: Any) -> Any:
    recipes: dict[tuple[Any, ...], _Recipe] = {}

    def recipe_for(arguments: tuple[Any, ...], named: dict[str, Any]) -> _Recipe | None:
        try:
            key = (*map(_key, arguments), *named, *map(_constant_key, named.values()))
            if (recipe := recipes.get(key)) is None:
                if len(recipes) >= _MOST_RECIPES:
                    recipes.clear()
                recipe = recipes[key] = _Recipe(method, arguments, named)
        except Exception:  # The front end then gets the real operands, which its complaint may quote.
            return None
        return recipe

    @wraps(method)
    def apply(*arguments: Any, _semantic: Any = None, **named: Any) -> Any:
        if _semantic is not None and (recipe := recipe_for(arguments, named)):
            return recipe.follow(arguments)
        return method(*arguments, **named, _semantic=_semantic)

    return apply
