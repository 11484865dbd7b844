"""The LDS of a batch's workgroups, and the checks for a missing barrier or wait.

Each byte has a state. It is 0 if any wave may read the byte. Otherwise it says that the byte is unwritten, or which
wave has written it since the last barrier, and whether by an asynchronous copy that the wave has not waited for.

A read that comes too early gives poison. A write that comes too early cannot be shown so, because in lockstep the other
wave has already used the right value. That is a fault.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moeverify.simulator.cells import POISON_BYTE, Atomic, gather, scatter
from moeverify.simulator.outcome import Fault
from moeverify.simulator.scoreboard import WaveSet
from moeverify.simulator.waves import Array, Mask, Waves

# The low bits hold the writer's number plus 1, or are all set for several writers that agree.
_WRITER = _SEVERAL = 0x3F
_IN_FLIGHT, _UNWRITTEN = 0x40, 0x80
# Triton masks a lane by giving it an address beyond this. The chip drops what is out of range.
MASKED = 2**30


@dataclass
class _Access:
    # Which of the accesses that were asked for lie inside LDS. The other fields are of those alone.
    inside: Mask | slice
    at: Array
    # The state that each would leave as a writer, as a column.
    own: Array
    # The bytes of a workgroup's LDS that they span.
    span: range


@dataclass
class _Read:
    access: _Access
    data: Array
    source: str
    # The line of a later write that may have touched the same bytes.
    threat: str | None = None


class Lds:
    """In each call, `address` and `who` have an entry for each access. `who` is its wave."""

    def __init__(self, groups: int, per_group: int, size: int) -> None:
        self.size, self._stride = size, -(-size // 16) * 16
        self._bytes = np.full(groups * self._stride, POISON_BYTE, np.uint8)
        self._states = np.full(groups * self._stride, _UNWRITTEN, np.uint8)
        group, wave = np.divmod(np.arange(groups * per_group), per_group)
        self._starts, self._owns = group * self._stride, (wave + 1).astype(np.uint8)
        # Since the last barrier: the reads, and the span of the writes.
        self._reads: list[_Read] = []
        self._written = range(0)

    def read(self, waves: Waves, address: Array, who: Array, size: int) -> Array:
        access = self._located(waves, address, who, size, "reads")
        data = gather(self._bytes, access.at, size)
        if (early := self._too_early(waves, access, size)) is None:
            self._reads.append(_Read(access, data, waves.source))
        else:
            data[early] = POISON_BYTE
        return _with_zeros_outside(data, access, len(address))

    def write(self, waves: Waves, address: Array, who: Array, data: Array) -> None:
        self._write(waves, self._located(waves, address, who, data.shape[1], "writes"), data, 0)

    def start_copy(self, waves: Waves, address: Array, who: Array, data: Array) -> Callable[[WaveSet], None]:
        """Write asynchronously. Returns what to call with the waves that have waited for it."""
        size = data.shape[1]
        access = self._located(waves, address, who, size, "writes")
        self._write(waves, access, data, _IN_FLIGHT)

        def finish(finished: WaveSet) -> None:
            at = access.at[finished[who[access.inside]]]
            scatter(self._states, at, gather(self._states, at, size) & ~np.uint8(_IN_FLIGHT))
            self._written = _hull(self._written, access.span)

        return finish

    def update(self, waves: Waves, address: Array, who: Array, data: Array, atomic: Atomic) -> Array:
        access = self._located(waves, address, who, atomic.size, "updates")
        early = self._too_early(waves, access, atomic.size)
        found = atomic.apply(self._bytes, access.at, data[access.inside])
        scatter(self._states, access.at, np.full(found.shape, _SEVERAL, np.uint8))
        self._written = _hull(self._written, access.span)
        if early is not None:
            self._poison(access.at[early.any(axis=1)], atomic.size)
        return _with_zeros_outside(found, access, len(address))

    def pass_barrier(self, groups: Mask, is_everyone: bool) -> None:
        """`is_everyone` says that no other workgroup is still running."""
        self.check_reads()
        self._reads.clear()
        if self._written:
            states = self._states.reshape(len(groups), -1)[:, self._written.start : self._written.stop]
            stays = states >= _IN_FLIGHT
            states *= stays if is_everyone else stays | ~groups[:, None]
        if is_everyone:
            self._written = range(0)

    def check_reads(self) -> None:
        """That no other wave has changed what was read since the last barrier."""
        for read in self._reads:
            if read.threat:
                self._check_kept(read)

    def _located(self, waves: Waves, address: Array, who: Array, size: int, verb: str) -> _Access:
        inside: Mask | slice = slice(None)
        end = int(address.max(initial=0)) + size
        if end > self.size:
            inside = address <= self.size - size
            if (address[~inside] < MASKED).any():
                waves.hazard(f"{verb} past the end of its {self.size} bytes of LDS, which the chip ignores")
            address, who = address[inside], who[inside]
            end = int(address.max(initial=0)) + size
        span = range(int(address.min(initial=end)), end)
        return _Access(inside, self._starts.take(who) + address, self._owns.take(who)[:, None], span)

    def _too_early(self, waves: Waves, access: _Access, size: int) -> Mask | None:
        """The bytes that these waves may not read yet, if there are any."""
        states = gather(self._states, access.at, size)
        if not np.count_nonzero(states):
            return None
        early: Mask = (states != 0) & (states != access.own) & (states != _SEVERAL)
        if not early.any():
            return None
        if (states & _IN_FLIGHT).any():
            waves.hazard("reads LDS before the copy into it has been waited for (a missing wait)")
        elif (early & (states != _UNWRITTEN)).any():
            waves.hazard("reads LDS that another wave wrote, with no barrier between (a missing barrier)")
        else:
            waves.hazard("reads LDS that nothing has written")
        return early

    def _write(self, waves: Waves, access: _Access, data: Array, in_flight: int) -> None:
        at, data, size = access.at, data[access.inside], data.shape[1]
        before = gather(self._states, at, size) & ~np.uint8(_UNWRITTEN)
        contested = np.zeros(len(at), np.bool_)
        if np.count_nonzero(before):
            # A wave's writes keep their order, and so do its copies, but a copy may finish after a later write.
            contested = ((before != 0) & (before != access.own) & (before != access.own | in_flight)).any(axis=1)
        raced = contested.copy()
        raced[contested] = (gather(self._bytes, at[contested], size) != data[contested]).any(axis=1)
        # A byte that several agreed on is each one's to change.
        raced[contested] &= (before[contested] != _SEVERAL).all(axis=1)
        scatter(self._bytes, at, data)
        scatter(self._states, at, (access.own | in_flight).repeat(size, axis=1))
        shared = self._states.take(at) != access.own[:, 0] | in_flight  # Two waves may meet in this very instruction.
        if (several := contested | shared).any():
            raced[shared] |= (gather(self._bytes, at[shared], size) != data[shared]).any(axis=1)
            scatter(self._states, at[several], np.full((int(several.sum()), size), _SEVERAL | in_flight, np.uint8))
        if raced.any():
            waves.hazard("writes LDS to which another wave or a copy writes another value (a missing barrier or wait)")
            self._poison(at[raced], size)
        self._written = _hull(self._written, access.span)
        for read in self._reads:
            if read.access.span.start < access.span.stop and access.span.start < read.access.span.stop:
                read.threat = waves.source

    def _check_kept(self, read: _Read) -> None:
        at, size = read.access.at, read.data.shape[1]
        writers = gather(self._states, at, size) & _WRITER
        by_another = (writers != 0) & (writers != read.access.own)
        if by_another.any() and (by_another & (gather(self._bytes, at, size) != read.data)).any():
            raise Fault(
                f"{read.threat}: overwrites LDS that another wave reads at {read.source}, "
                "with no barrier between (a missing barrier)"
            )

    def _poison(self, at: Array, size: int) -> None:
        scatter(self._bytes, at, np.full((len(at), size), POISON_BYTE, np.uint8))


def _hull(first: range, second: range) -> range:
    if not (first and second):
        return first or second
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _with_zeros_outside(data: Array, access: _Access, count: int) -> Array:
    if len(data) == count:
        return data
    whole = np.zeros((count, data.shape[1]), np.uint8)
    whole[access.inside] = data
    return whole
