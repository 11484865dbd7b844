"""Telling the worker whose code the child is running, so that a death or a hang is blamed rightly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class Phase(StrEnum):
    PREPARING = "preparing"
    LOADING = "loading"
    CALLING = "calling"
    JUDGING = "judging"


_listeners: list[Callable[[Phase], None]] = []


def listen(listener: Callable[[Phase], None]) -> None:
    _listeners.append(listener)


@contextmanager
def users_code(phase: Phase) -> Iterator[None]:
    _announce(phase)
    try:
        yield
    finally:
        _announce(Phase.JUDGING if phase is Phase.CALLING else Phase.PREPARING)


def _announce(phase: Phase) -> None:
    for listener in _listeners:
        listener(phase)
