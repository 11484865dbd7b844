"""The registers of a batch of waves.

A register is an array with a row for each wave and a column for each lane. It has one row if all waves agree, and one
column if all lanes do, which makes uniform work cheap. Arrays are never changed: a write binds a new one. So a move
costs nothing, a source cannot be overwritten while it is read, and identity tells that a register has not changed.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moeverify.simulator.assembly import EXEC, NULL, SCALAR_REGISTERS, Instruction
from moeverify.simulator.chips import Chip
from moeverify.simulator.outcome import Outcome
from moeverify.simulator.scoreboard import Scoreboard

if TYPE_CHECKING:
    from moeverify.simulator.global_memory import GlobalMemory
    from moeverify.simulator.lds import Lds

Array = NDArray[Any]
Mask = NDArray[np.bool_]
# What an instruction is decoded into.
Step = Callable[["Waves"], None]
Decoder = Callable[[Instruction], Step]

# A NaN as fp32, and in each half as fp16 and bf16.
POISON = np.full((1, 1), 0x7FFF7FFF, np.uint32)
ZERO = np.zeros((1, 1), np.uint32)
_ALL_ONES = ~ZERO
# As many as code can name. Two spare ones follow them.
VECTOR_REGISTERS = 1024


class Waves:
    """Whole workgroups, which are numbered from `first_group` in the launch."""

    def __init__(
        self, chip: Chip, first_group: int, groups: int, per_group: int, memory: "GlobalMemory", lds: "Lds"
    ) -> None:
        self.chip, self.memory, self.lds = chip, memory, lds
        self.outcome: Outcome = memory.outcome
        self.first_group, self.per_group, self.total = first_group, per_group, groups * per_group
        # Which wave each row is. The rows of waves that have ended are removed.
        self.ids = np.arange(self.total)
        self.lane = np.arange(chip.lanes, dtype=np.uint32)[None]
        self.vector: list[Array] = [POISON] * (VECTOR_REGISTERS + 2)
        self.scalar: list[Array] = [POISON] * SCALAR_REGISTERS
        self.scalar[EXEC : EXEC + 2] = _ALL_ONES, _ALL_ONES
        self.scalar[NULL : NULL + 2] = ZERO, ZERO
        self.scc: Array = np.zeros((1, 1), np.bool_)
        # Whether conversions to a narrow float clamp, by bit 23 of the mode register.
        self.saturates: Array = np.zeros((1, 1), np.bool_)
        self.scoreboard = Scoreboard(self.total, chip.is_gfx9)
        # Each lane's private memory, as [wave, lane, byte].
        self.scratch = np.empty((self.total, chip.lanes, 0), np.uint8)
        # A workgroup that has used an integer atomic or a volatile load may hold a lock, or be waiting for one.
        self.synchronised = np.zeros(groups, np.bool_)
        # The stores to global memory that no barrier has followed yet.
        self.recent_stores: list[Callable[[], None]] = []
        # The source line of the instruction that is running.
        self.source = ""
        # Values that were derived from registers, each with those registers' arrays.
        self._derived: dict[Any, tuple[list[Array], Any]] = {}
        # The rows that execute, the same as a set of all the batch's waves, and the lanes that do. None means all.
        self.active: Mask | None = None
        self.running = np.ones(self.total, np.bool_)
        self.live: Mask | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ids), self.chip.lanes

    def hazard(self, text: str) -> None:
        self.outcome.hazards.setdefault(f"{self.source}: {text}")

    def activate(self, rows: Mask) -> None:
        self.active = None if rows.all() else rows[:, None]
        self.running = np.zeros(self.total, np.bool_)
        self.running[self.ids[rows]] = True
        self._follow_exec()

    def keep(self, rows: Mask) -> None:
        """Remove the other rows."""
        self.ids = self.ids[rows]
        self._derived.clear()
        for file in (self.vector, self.scalar):
            file[:] = [words if len(words) == 1 else words[rows] for words in file]
        self.scc, self.saturates = (flag if len(flag) == 1 else flag[rows] for flag in (self.scc, self.saturates))

    def set_vector(self, register: int, words: Array) -> None:
        self.vector[register] = words if self.live is None else np.where(self.live, words, self.vector[register])

    def set_scalar(self, register: int, words: Array) -> None:
        if register >= NULL:
            return
        self.scalar[register] = self.where_active(words, self.scalar[register])
        if register >= EXEC:
            self._follow_exec()

    def where_active(self, new: Array, old: Array) -> Array:
        return new if self.active is None else np.where(self.active, new, old)

    def mask(self, register: int) -> Mask:
        """The bits of a scalar register, or of a pair for 64 lanes, as a flag for each lane."""
        flags: Mask = self.derived(register, self.scalar[register : register + self.chip.lanes // 32], _unpacked)
        return flags

    def set_mask(self, register: int, flags: Mask) -> None:
        """Lanes that do not execute get 0."""
        flags = self.widened(flags if self.live is None else flags & self.live)
        packed = np.ascontiguousarray(np.packbits(flags, axis=1, bitorder="little")).view(np.uint32)
        words = [packed[:, n : n + 1] for n in range(packed.shape[1])]
        self._derived[register] = words, flags
        for n, word in enumerate(words):
            self.set_scalar(register + n, word)

    def derived(self, key: Any, registers: list[Array], derive: Callable[[list[Array]], Any]) -> Any:
        """`derive(registers)`, which is computed again only when one of them has changed."""
        known = self._derived.get(key)
        if known is None or any(old is not new for old, new in zip(known[0], registers, strict=True)):
            known = self._derived[key] = registers, derive(registers)
        return known[1]

    def remember(self, key: Any, registers: list[Array], value: Any) -> None:
        self._derived[key] = registers, value

    def widened(self, values: Array) -> Array:
        """With a column for each lane."""
        return values if values.shape[1] > 1 else values.repeat(self.chip.lanes, axis=1)

    def full(self, values: Array) -> Array:
        """With a row for each wave too."""
        values = self.widened(values)
        return values if len(values) == len(self.ids) else values.repeat(len(self.ids), axis=0)

    def stacked(self, registers: list[Array]) -> Array:
        """As [row, lane, register]."""
        words = np.empty((*self.shape, len(registers)), np.uint32)
        for n, register in enumerate(registers):
            words[..., n] = register
        return words

    def of_live(self, values: Array) -> Array:
        """The values of the lanes that execute, in one list. Further axes are kept."""
        if values.shape[:2] != self.shape:
            values = self.full(values)
        return values.reshape(-1, *values.shape[2:]) if self.live is None else values[self.live]

    def waves_of_live(self) -> Array:
        """The wave of each lane that executes."""
        key: list[Any] = [self.ids, self.live]
        waves: Array = self.derived("waves of live", key, lambda _: self.of_live(self.ids[:, None]))
        return waves

    def set_live(self, first: int, words: Array) -> None:
        """Fill consecutive vector registers from [live lane, register]."""
        if self.live is None:
            self.vector[first : first + words.shape[1]] = np.ascontiguousarray(words.T).reshape(-1, *self.shape)
            return
        for n, column in enumerate(words.T):
            register = self.full(self.vector[first + n]).copy()
            register[self.live] = column
            self.vector[first + n] = register

    def _follow_exec(self) -> None:
        flags = self.mask(EXEC) if self.active is None else self.mask(EXEC) & self.active
        self.live = None if flags.all() else self.full(flags)


def _unpacked(words: list[Array]) -> Mask:
    packed = np.empty((max(map(len, words)), len(words)), np.uint32)
    for n, word in enumerate(words):
        packed[:, n : n + 1] = word
    return np.unpackbits(packed.view(np.uint8), axis=1, bitorder="little").view(np.bool_)
