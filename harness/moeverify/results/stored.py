"""Reading what a later moeverify may have written: within a format version, keys are only ever added."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, TypeVar

Value = TypeVar("Value")

_NAMES: dict[object, frozenset[str]] = {}


def from_known(kind: Callable[..., Value], row: Mapping[str, Any]) -> Value:
    """The dataclass, from those keys that it has."""
    if kind not in _NAMES:
        _NAMES[kind] = frozenset(signature(kind).parameters)
    return kind(**{name: value for name, value in row.items() if name in _NAMES[kind]})
