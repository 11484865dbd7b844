"""What the hooks inside torch and Triton know of the call in progress, and what they find."""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moeverify.hooks.regions import Region
from moeverify.simulator.outcome import Counters

_MOST_STORES = 512


@dataclass(frozen=True)
class Store:
    """One that the interpreter made. It holds its storage, so that nothing else gets those addresses."""

    line: str
    storage: object
    addresses: NDArray[np.uint64]
    bits: NDArray[Any]


@dataclass
class Observer:
    # Which config an autotuner must use, counted round its list; None lets it try them all, as on a cold call.
    pick: int | None = 0
    # By the address of their storage.
    operands: dict[int, tuple[str, Tensor]] = field(default_factory=dict)
    unwritten: dict[int, NDArray[np.uint8]] = field(default_factory=dict)
    # Ordered sets.
    hazards: dict[str, None] = field(default_factory=dict)
    launches: dict[str, None] = field(default_factory=dict)
    # The address of every tensor that a launch was given.
    reached: set[int] = field(default_factory=set)
    # The most configs that any autotuner could choose from, and the ones that were used.
    choices: int = 1
    chosen: dict[str, None] = field(default_factory=dict)
    # What launches raised. A launcher may catch that, and go on by another path.
    raised: list[Exception] = field(default_factory=list)
    # Of each simulated launch, with its function's name.
    counters: list[tuple[str, Counters]] = field(default_factory=list)
    # By path, the lines of Triton source that ran, as `reach.branches` takes them.
    lines: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    # Told of each launch, with its function and arguments. In a dry call that is all that becomes of a launch.
    on_launch: Callable[[Any, Any, dict[str, Any]], None] | None = None
    is_dry: bool = False
    # Whether it called an op that is not torch's own.
    has_custom_op: bool = False
    # The latest of them.
    stores: deque[Store] = field(default_factory=lambda: deque(maxlen=_MOST_STORES))

    def stored_by(self, element: Tensor) -> str | None:
        """None if the element has been copied or changed since."""
        for store in reversed(self.stores):
            if (found := store.bits[store.addresses == element.data_ptr()]).size:
                return (
                    store.line if found[-1].tobytes() == ctypes.string_at(element.data_ptr(), element.nbytes) else None
                )
        return None

    def region(self, tensor: Tensor, name: str) -> Region:
        """What a launch may touch through this tensor. An operand goes by its own name."""
        address = tensor.untyped_storage().data_ptr()
        if address in self.operands:
            name, operand = self.operands[address]
            return Region.of_operand(operand, name)
        region = Region.of_storage(tensor, name)
        region.unwritten = self.unwritten.get(address)
        return region


_active: list[Observer] = []


def active_observer() -> Observer | None:
    return _active[-1] if _active else None


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    _active.append(observer)
    try:
        yield
    finally:
        _active.pop()
