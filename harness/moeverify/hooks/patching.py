"""Wrapping Triton's private functions."""

from collections.abc import Callable
from typing import Any


def wraps_attribute(owner: object, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Replace each attribute by the decorated function, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        for name in names:
            setattr(owner, name, _bound(wrapper, getattr(owner, name)))

    return replace


def _bound(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    # A real function, unlike a partial, becomes a method when it is set on a class.
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)
