"""Running a batch of waves to their end.

The waves that are furthest behind in the code go next, and the others are masked. So waves that part at a branch run
together again from where their paths meet.
"""

from collections.abc import Iterator

import numpy as np

from moeverify.simulator.assembly import SCALAR_REGISTERS
from moeverify.simulator.blocks import Block, Blocks, Decoded
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import POISON, Mask, Waves


def run_batch(blocks: Blocks, waves: Waves) -> Iterator[None]:
    """Yields whenever all that are left may be waiting for a workgroup of another batch."""
    places = np.full(waves.total, blocks.program.entry)
    at_barrier = np.zeros(waves.total, np.bool_)
    # A loop that follows an atomic may be spinning on a lock. After each round of it, all others get their turn.
    resting = np.zeros(waves.total, np.bool_)
    while True:
        if (ended := blocks.is_end[places] & ~at_barrier).any():
            _end(waves, ended)
            places, at_barrier, resting = places[~ended], at_barrier[~ended], resting[~ended]
            if not len(places):
                return
        if at_barrier.any() and (released := _released(waves, at_barrier)).any():
            at_barrier &= ~released
            continue
        ready = ~(at_barrier | resting)
        if not ready.any():
            yield
            resting[:] = False
            continue
        start = int(places[ready].min())
        rows, block = ready & (places == start), blocks[start]
        waves.activate(rows)
        _execute(block, waves)
        places[rows] = block.following
        at_barrier |= rows & block.ends_in_barrier
        if block.is_taken:
            taken = rows & block.is_taken(waves)
            places[taken] = block.target
            if block.target <= start:
                resting |= taken & waves.synchronised[waves.ids // waves.per_group]


def _execute(block: Block, waves: Waves) -> None:
    scoreboard = waves.scoreboard
    try:
        for instruction, waves.source in block.instructions:
            if instruction.needs & scoreboard.pending:
                _execute_early(instruction, waves)
            else:
                instruction.step(waves)
    except Unsupported as refusal:
        raise Unsupported(f"{refusal} (at {waves.source})") from None
    counters, running = waves.outcome.counters, int(np.count_nonzero(waves.running))
    for name, count in block.counts.items():
        setattr(counters, name, getattr(counters, name) + count * running)


def _execute_early(instruction: Decoded, waves: Waves) -> None:
    """A register whose load has not been waited for holds poison, for as long as this instruction takes."""
    replaced = []
    for late, who in waves.scoreboard.in_flight(instruction.needs, waves.running):
        waves.hazard("uses a register before the load into it has been waited for (a missing wait)")
        for number in {bit // 2 for bit in range(late.bit_length()) if late >> bit & 1}:
            file, index = (
                (waves.scalar, number) if number < SCALAR_REGISTERS else (waves.vector, number - SCALAR_REGISTERS)
            )
            poisoned = np.where(who[waves.ids, None], POISON, file[index])
            replaced.append((file, index, file[index], poisoned))
            file[index] = poisoned
    instruction.step(waves)
    for file, index, loaded, poisoned in reversed(replaced):
        if file[index] is poisoned:
            file[index] = loaded


def _released(waves: Waves, at_barrier: Mask) -> Mask:
    """Pass the barrier in each workgroup all of whose waves have reached it or have ended. Returns their rows."""
    group = waves.ids // waves.per_group
    passing = np.zeros(len(waves.synchronised), np.bool_)
    passing[group[at_barrier]] = True
    passing[group[~at_barrier]] = False
    released: Mask = passing[group]
    if released.any():
        waves.lds.pass_barrier(passing, is_everyone=bool(released.all()))
        while waves.recent_stores:
            waves.recent_stores.pop()()
    return released


def _end(waves: Waves, ended: Mask) -> None:
    gone = np.zeros(waves.total, np.bool_)
    gone[waves.ids[ended]] = True
    waves.lds.check_reads()
    if not ended.all():
        waves.scoreboard.drain(gone)
        waves.keep(~ended)
