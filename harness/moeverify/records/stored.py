"""From stored JSON back to dataclasses, checked against their annotations and their format's version."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from moeverify.errors import UsageError

Value = TypeVar("Value")
_Reader = Callable[[Any], Any]

_WORDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_ALSO = {float: (int,), bool: (int,), list: (tuple,)}
_MOST_INTEGER = 1 << 128


class Damage(ValueError):
    """`keys` lead to the value that is wrong."""

    def __init__(self, problem: str, *keys: object) -> None:
        super().__init__(f"{'.'.join(map(str, keys))} {problem}".strip())
        self.problem, self.keys = problem, keys


def restored(kind: type[Value], stored: object) -> Value:
    value: Value = _reader(cast(Any, kind))(stored)
    return value


@cache
def _reader(kind: Any) -> _Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda stored: stored
    if kind is NoneType:
        return lambda stored: None
    if origin is UnionType:
        (read,) = (_reader(argument) for argument in arguments if argument is not NoneType)
        return lambda stored: None if stored is None else read(stored)
    if origin in (list, tuple):
        item = _reader(arguments[0])
        return lambda stored: origin(_at(index, item, one) for index, one in enumerate(_checked(list, stored)))
    if origin is dict:
        item = _reader(arguments[1])
        return lambda stored: {key: _at(key, item, one) for key, one in _checked(dict, stored).items()}
    if kind is bool:
        return lambda stored: bool(_checked(bool, stored))
    if is_dataclass(kind):
        return _dataclass_reader(kind)
    if issubclass(kind, Enum):
        return lambda stored: _made(kind, _checked(str, stored))
    if issubclass(kind, tuple):
        return lambda stored: _made(kind, *_reader(list[str])(stored))
    return lambda stored: _checked(kind, stored)


def _dataclass_reader(kind: Any) -> _Reader:
    hints = get_type_hints(kind)
    readers = {item.name: _reader(hints[item.name]) for item in fields(kind)}
    required = [item.name for item in fields(kind) if item.default is MISSING and item.default_factory is MISSING]

    def read(stored: Any) -> Any:
        row = _checked(dict, stored)
        if absent := [name for name in required if name not in row]:
            raise Damage("is missing", absent[0])
        given = (name for name in readers if row.get(name) is not None or name in required)
        return _made(kind, **{name: _at(name, readers[name], row[name]) for name in given})

    return read


def _at(key: object, read: _Reader, stored: object) -> Any:
    try:
        return read(stored)
    except Damage as damage:
        raise Damage(damage.problem, key, *damage.keys) from None


def _checked(kind: type, stored: Any) -> Any:
    if type(stored) is not kind and not isinstance(stored, (kind, *_ALSO.get(kind, ()))):
        raise Damage(f"must be {_WORDS[kind]}, not {stored!r:.60}")
    if type(stored) is int and abs(stored) > _MOST_INTEGER:
        raise Damage("is too large")
    return stored


def _made(kind: Any, /, *values: Any, **named: Any) -> Any:
    try:
        return kind(*values, **named)
    except (ValueError, TypeError) as error:
        raise Damage(f"is not valid: {error}") from None


def refuse_newer(place: object, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(
            f"{place} has format version {version}; this moeverify reads up to {newest}. Upgrade moeverify to open it"
        )


def versioned_json(place: object, text: bytes | str, newest: int) -> dict[str, Any]:
    """The object, less its `format_version`."""
    stored = json_object(text)
    if type(version := stored.pop("format_version", None)) is not int or version < 1:
        raise Damage("must be a whole number from 1", "format_version")
    refuse_newer(place, version, newest)
    return stored


def versioned_text(stored: dict[str, Any], version: int) -> str:
    return json.dumps({"format_version": version, **stored}, indent=1) + "\n"


def json_object(text: bytes | str) -> dict[str, Any]:
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damage(f"it is not JSON: {error}") from None
    if not isinstance(stored, dict):
        raise Damage("it is not a JSON object")
    return stored


@contextmanager
def opening(place: object) -> Iterator[None]:
    """What is wrong with a stored file is for its user to mend."""
    try:
        yield
    except Damage as damage:
        raise UsageError(f"{place} is damaged: {damage}") from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or place}: {error.strerror}") from None
