"""Telling the worker whose code the child is running, so that a death or a hang is blamed rightly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class Phase(StrEnum):
    PREPARING = "preparing"
    LOADING = "loading"
    CALLING = "calling"
    # The call has returned, and the GPU has not yet finished its launches.
    FINISHING = "finishing"
    # Triton compiles a launch for the simulator.
    BUILDING = "building"
    JUDGING = "judging"


_listeners: list[Callable[[Phase], None]] = []
_current = Phase.PREPARING


def listen(listener: Callable[[Phase], None]) -> None:
    _listeners.append(listener)


@contextmanager
def users_code(phase: Phase) -> Iterator[None]:
    _announce(phase)
    try:
        yield
    finally:
        _announce(Phase.JUDGING if phase is Phase.CALLING else Phase.PREPARING)


def finishing() -> None:
    _announce(Phase.FINISHING)


@contextmanager
def building() -> Iterator[None]:
    """The phase that it interrupts begins anew, with its whole deadline."""
    interrupted = _current
    _announce(Phase.BUILDING)
    try:
        yield
    finally:
        _announce(interrupted)


def _announce(phase: Phase) -> None:
    global _current
    _current = phase
    for listener in _listeners:
        listener(phase)
