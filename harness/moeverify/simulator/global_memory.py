"""Global memory: the host's own, at its own addresses, but only within the regions that a launch is given.

An access outside them is a fault. A race or a read of unwritten memory need not matter, since the value may be
discarded, so those give poison and a hazard.

To find races, each byte that a launch writes is stamped with its writer. Two workgroups are never ordered, unless the
later has synchronised through an atomic. Two waves of one workgroup are ordered by a barrier between their accesses.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeverify.simulator.cells import POISON_BYTE, Atomic, gather, scatter
from moeverify.simulator.outcome import Fault, Outcome, Unsupported
from moeverify.simulator.waves import Array, Mask, Waves

# From a stamp's lowest bit: whether no barrier has followed, whether by an atomic, the wave, the workgroup plus 1.
_RECENT, _ATOMIC, _WAVE_SHIFT, _GROUP_SHIFT = 1, 2, 2, 7
_MOST_GROUPS = 2**25 - 1


class Region(Protocol):
    name: str
    start: int
    size: int
    # Whether it is one of the kernel's inputs.
    is_operand: bool
    # Non-zero for each byte that nothing has written. The simulator keeps it up to date.
    unwritten: NDArray[np.uint8] | None

    def first_stray(self, offsets: NDArray[np.int64], width: int) -> str | None:
        """Where the first access lies that is outside the region, or in a gap of it."""


class _Mapped:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * region.size).from_address(region.start))
        # Four bytes for each of the region's, once it has been written.
        self._stamps: Array | None = None

    def stamps(self, at: Array, size: int) -> Array | None:
        return None if self._stamps is None else gather(self._stamps, 4 * at, 4 * size).view(np.uint32)

    def stamp(self, at: Array, size: int, stamps: Array) -> None:
        if self._stamps is None:
            self._stamps = np.zeros(4 * len(self.bytes), np.uint8)
        scatter(self._stamps, 4 * at, np.broadcast_to(stamps, (len(at), size)).copy().view(np.uint8))

    def pass_barrier(self, at: Array, size: int) -> None:
        if (stamps := self.stamps(at, size)) is not None:
            self.stamp(at, size, stamps & ~np.uint32(_RECENT))

    def has_unwritten(self, at: Array, size: int) -> bool:
        return self.region.unwritten is not None and bool(gather(self.region.unwritten, at, size).any())

    def poison(self, at: Array, size: int) -> None:
        scatter(self.bytes, at, np.full((len(at), size), POISON_BYTE, np.uint8))


class GlobalMemory:
    """In each call, `address` and `who` have an entry for each access. `who` is its wave."""

    def __init__(
        self, regions: Sequence[Region], outcome: Outcome, masks_by_range: bool = True, swaps_words: bool = False
    ) -> None:
        self.outcome, self._masks_by_range, self._swaps_words = outcome, masks_by_range, swaps_words
        in_order = sorted((region for region in regions if region.size), key=lambda region: region.start)
        self._mapped = [_Mapped(region) for region in in_order]
        # An address belongs to the nearest region, which a fault then names.
        self._borders = [min((a.start + a.size + b.start + 1) // 2, b.start) for a, b in pairwise(in_order)]

    def load(self, waves: Waves, address: Array, who: Array, size: int) -> Array:
        data = np.empty((len(address), size), np.uint8)
        for mapped, chosen, at in self._located(waves, address, size, "reads"):
            found = self._read(waves, mapped, at, who[chosen], size)
            if len(found) == len(data):
                return found
            data[chosen] = found
        return data

    def load_scalar(self, waves: Waves, address: Array, who: Array, size: int) -> Array:
        """The compiler may widen a scalar load past the end of what the source reads. Those bytes are poison."""
        data = np.empty((len(address), size), np.uint8)
        for mapped, chosen, at in self._located(waves, address, 1, "reads"):
            offsets = at[:, None] + np.arange(size)
            inside = offsets < len(mapped.bytes)
            found = np.full(offsets.shape, POISON_BYTE, np.uint8)
            readers = np.broadcast_to(who[chosen, None], offsets.shape)[inside]
            found[inside] = self._read(waves, mapped, offsets[inside], readers, 1)[:, 0]
            data[chosen] = found
        return data

    def store(self, waves: Waves, address: Array, who: Array, data: Array) -> None:
        size = data.shape[1]
        for mapped, chosen, at in self._located(waves, address, size, "writes"):
            new, mine = data[chosen], _stamps_of(waves, who[chosen])
            raced = _unordered(waves, mapped.stamps(at, size), mine, who[chosen])
            if raced.any():  # Writers that agree on the value do no harm.
                raced &= (gather(mapped.bytes, at, size) != new).any(axis=1)
            scatter(mapped.bytes, at, new)
            raced |= (gather(mapped.bytes, at, size) != new).any(axis=1)  # Two lanes of this store may disagree too.
            self._note_written(waves, mapped, at, size, mine)
            if raced.any():
                waves.hazard(
                    f"writes part of {mapped.region.name} to which another wave or lane writes another value (a race)"
                )
                mapped.poison(at[raced], size)

    def update(self, waves: Waves, address: Array, who: Array, data: Array, atomic: Atomic) -> Array:
        size = atomic.size
        found = np.empty((len(address), size), np.uint8)
        for mapped, chosen, at in self._located(waves, address, size, "atomically updates"):
            name, mine, before = mapped.region.name, _stamps_of(waves, who[chosen]), mapped.stamps(at, size)
            if atomic.reads and mapped.has_unwritten(at, size):
                waves.hazard(f"atomically updates part of {name} that nothing has written")
            plain = None if before is None else np.where(before & _ATOMIC, np.uint32(0), before)
            raced = _unordered(waves, plain, mine, who[chosen])
            found[chosen] = atomic.apply(mapped.bytes, at, data[chosen])
            self._note_written(waves, mapped, at, size, mine | _ATOMIC)
            if raced.any():
                waves.hazard(f"atomically updates part of {name} that another wave plainly stores (a race)")
                mapped.poison(at[raced], size)
        return found

    def dropped(self, waves: Waves, offset: int) -> None:
        """Told of a buffer access that fails the range check, although the compiler did not mask it."""
        offset -= 2**32 if offset >= 2**32 - 2**28 else 0  # That is far more likely to be negative.
        text = (
            f"the range check silently drops a buffer access at byte offset {offset}, which is before the start of its "
            "tensor or past 2 GiB (a 32-bit offset may have overflowed)"
        )
        if not self._masks_by_range:
            raise Fault(f"{waves.source}: {text}")
        waves.hazard(text)

    def _read(self, waves: Waves, mapped: _Mapped, at: Array, who: Array, size: int) -> Array:
        found = gather(mapped.bytes, at, size)
        if mapped.has_unwritten(at, size):
            waves.hazard(f"reads part of {mapped.region.name} that nothing has written")
        stamps = mapped.stamps(at, size)
        if stamps is not None and (raced := _unordered(waves, stamps, _stamps_of(waves, who), who)).any():
            waves.hazard(
                f"reads part of {mapped.region.name} that another wave writes, with nothing between them (a race)"
            )
            found[raced] = POISON_BYTE
        return found

    def _note_written(self, waves: Waves, mapped: _Mapped, at: Array, size: int, stamps: Array) -> None:
        mapped.stamp(at, size, stamps)
        waves.recent_stores.append(partial(mapped.pass_barrier, at, size))
        if mapped.region.unwritten is not None:
            scatter(mapped.region.unwritten, at, np.zeros((len(at), size), np.uint8))
        if mapped.region.is_operand:
            waves.hazard(f"writes to its input {mapped.region.name}")

    def _located(
        self, waves: Waves, address: Array, size: int, verb: str
    ) -> Iterator[tuple[_Mapped, Mask | slice, Array]]:
        """Each region that is touched, which of the accesses touch it, and at what offsets."""
        if not len(address):
            return
        first, last = (bisect_right(self._borders, int(end)) for end in (address.min(), address.max()))
        for number in range(first, last + 1):
            mapped = self._mapped[number]
            chosen = slice(None) if first == last else np.searchsorted(self._borders, address, "right") == number
            at = address[chosen] - mapped.region.start
            if not len(at):
                continue
            if stray := mapped.region.first_stray(at, size):
                if self._swaps_words and size == 4 and _holds_half_of_each(mapped.region, at):
                    # LLVM makes a 16-bit atomic by swapping its whole word, which leaves the other half as it was.
                    raise Unsupported(f"a 16-bit atomic on a word that lies only half in {mapped.region.name}")
                wrapped = " (a 32-bit offset may have overflowed)" if mapped.region.size >= 2**31 else ""
                raise Fault(f"{waves.source}: {verb} {stray}{wrapped}")
            yield mapped, chosen, at


def _holds_half_of_each(region: Region, words: Array) -> bool:
    halves = np.unique(words)[:, None, None] + [[0], [2]]
    return all(any(region.first_stray(half, 2) is None for half in pair) for pair in halves)


def _stamps_of(waves: Waves, who: Array) -> Array:
    group, wave = np.divmod(who, waves.per_group)
    stamps: Array = ((waves.first_group + group) % _MOST_GROUPS + 1) << _GROUP_SHIFT | wave << _WAVE_SHIFT | _RECENT
    return stamps.astype(np.uint32)[:, None]


def _unordered(waves: Waves, theirs: Array | None, mine: Array, who: Array) -> Mask:
    """Whether each access meets a write that nothing orders before it."""
    if theirs is None or not theirs.any():
        return np.zeros(len(mine), np.bool_)
    difference = theirs ^ mine
    by_other_group = (theirs != 0) & (difference >> _GROUP_SHIFT != 0)
    by_other_wave = (theirs & _RECENT != 0) & (difference >> _WAVE_SHIFT != 0)
    unordered: Mask = (by_other_group | by_other_wave).any(axis=1) & ~waves.synchronised[who // waves.per_group]
    return unordered
