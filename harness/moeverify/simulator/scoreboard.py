"""Which loads each wave has waited for.

The simulator finishes a load at once. A chip does not: it counts the loads that are in flight, and the code must wait
for the count to fall before it uses a result. Each counter is a queue, whose entries finish in order. A wave
stalls while its counter is full, and LLVM leaves out the waits that this makes needless.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# With an entry for each wave of the batch, whether or not it has ended.
WaveSet = NDArray[np.bool_]

_CAPACITY, _GFX9_LDS_CAPACITY = 63, 15


@dataclass(slots=True)
class _Ticket:
    """One instruction in flight."""

    # Its place in each wave's queue, or 0 if the wave did not execute it or has waited for it.
    place: NDArray[np.int64]
    registers: int
    # Told which waves have now waited for it.
    on_finish: Callable[[WaveSet], None] | None


class Scoreboard:
    def __init__(self, waves: int, is_gfx9: bool) -> None:
        # Scalar loads finish in any order, so a full counter says nothing of any one.
        self._capacities = {"scalar": math.inf, "lds": _GFX9_LDS_CAPACITY if is_gfx9 else _CAPACITY}
        self._issued: defaultdict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros(waves, np.int64))
        self._tickets: defaultdict[str, list[_Ticket]] = defaultdict(list)
        # The registers that some wave has not waited for, as in `Operand.bits`.
        self.pending = 0

    def issue(
        self, counter: str, waves: WaveSet, registers: int = 0, on_finish: Callable[[WaveSet], None] | None = None
    ) -> None:
        issued = self._issued[counter] = self._issued[counter] + waves
        if registers or on_finish:
            self._tickets[counter].append(_Ticket(issued * waves, registers, on_finish))
            self.pending |= registers
        capacity, tickets = self._capacities.get(counter, _CAPACITY), self._tickets[counter]
        if tickets and (issued - tickets[0].place).max() >= capacity:
            self.wait(counter, waves, int(capacity))

    def wait(self, counter: str, waves: WaveSet, left: int) -> None:
        """These waves wait until no more than `left` of the counter's instructions are in flight."""
        if not (tickets := self._tickets[counter]):
            return
        places = np.array([ticket.place for ticket in tickets])
        finished = (places > 0) & (places <= (self._issued[counter] - left) * waves)
        places[finished] = 0
        for number in np.flatnonzero(finished.any(axis=1)):
            ticket = tickets[number]
            ticket.place = places[number]
            if ticket.on_finish:
                ticket.on_finish(finished[number])
        self._tickets[counter] = [tickets[number] for number in np.flatnonzero(places.any(axis=1))]
        self.pending = 0
        for queue in self._tickets.values():
            for ticket in queue:
                self.pending |= ticket.registers

    def drain(self, waves: WaveSet) -> None:
        for counter in list(self._tickets):
            self.wait(counter, waves, 0)

    def in_flight(self, registers: int, waves: WaveSet) -> list[tuple[int, WaveSet]]:
        """Those of the registers that some of the waves have not waited for, with those waves."""
        tickets = (ticket for queue in self._tickets.values() for ticket in queue if ticket.registers & registers)
        found = ((ticket.registers & registers, (ticket.place > 0) & waves) for ticket in tickets)
        return [(late, who) for late, who in found if who.any()]
