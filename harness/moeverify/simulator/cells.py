"""Moving many small runs of bytes at once, between a memory and the registers of the lanes that execute.

Data in transit is an array of bytes with a row for each access.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from moeverify.simulator.assembly import Operand
from moeverify.simulator.operands import TYPES, registers
from moeverify.simulator.waves import Array, Waves

# A NaN in every float format that has one but FP8's fnuz types, and a NaN scale.
POISON_BYTE = 0xFF


def _cells(memory: Array, at: Array, size: int) -> tuple[Array, Array]:
    """The memory as runs of `size` bytes, and the index of the run at each offset."""
    if size & (size - 1) == 0 and not np.bitwise_or.reduce(at) & (size - 1):
        return memory[: len(memory) & -size].view(f"V{size}"), at >> (size.bit_length() - 1)
    return np.ndarray((len(memory) - size + 1,), f"V{size}", memory, strides=(1,)), at


def gather(memory: Array, at: Array, size: int) -> Array:
    cells, index = _cells(memory, at, size)
    # `take` is the faster, but would first copy runs that overlap.
    found: Array = cells.take(index) if cells.flags.c_contiguous else cells[index]
    return found.view(np.uint8).reshape(-1, size)


def scatter(memory: Array, at: Array, data: Array) -> None:
    """Of several rows for one place, the last wins."""
    cells, index = _cells(memory, at, data.shape[1])
    cells[index] = np.ascontiguousarray(data).view(cells.dtype)[:, 0]


@dataclass(frozen=True)
class Width:
    """What the end of a load's or store's opcode says."""

    size: int
    is_signed: bool = False
    # The half of the register, for a `d16` form.
    half: int | None = None

    @property
    def registers(self) -> int:
        return -(-self.size // 4)

    def words(self, data: Array) -> Array:
        """What a load puts in its registers."""
        if self.size >= 4:
            return data.view(np.uint32)
        words = data.view(f"{'i' if self.is_signed else 'u'}{self.size}").astype(np.uint32)
        # With ECC, which these chips have, a load into one half zeroes the other.
        return words if self.half is None else (words & 0xFFFF) << (16 * self.half)

    def data_in(self, operand: Operand) -> Callable[[Waves], Array]:
        """What a store takes from its registers."""
        half = operand.half or self.half or 0
        source = slice(operand.first, operand.first + 1)
        if operand.half is None:
            source = registers(operand, count=self.registers)
        return lambda waves: waves.of_live(waves.stacked(waves.vector[source])).view(np.uint8)[:, 2 * half :][
            :, : self.size
        ]

    def destination(self, operand: Operand) -> int:
        if operand.half is not None and operand.half == self.half:
            return operand.first
        return int(registers(operand, count=self.registers).start)


@dataclass(frozen=True)
class Atomic:
    kind: str
    # Takes what memory holds and the instruction's data, and gives what memory is to hold.
    update: Callable[..., Array]
    operands: int = 1
    # Whether what it leaves depends on what it finds.
    reads: bool = True
    # Whether locks and flags can be made of it.
    synchronises: bool = True

    @property
    def size(self) -> int:
        return TYPES[self.kind].itemsize

    def apply(self, memory: Array, at: Array, data: Array) -> Array:
        """Accesses to one place take turns, in order. Returns what each found there."""
        values = np.ascontiguousarray(data).view(TYPES[self.kind])
        found = np.empty((len(at), self.size), np.uint8)
        by_place = np.argsort(at, kind="stable")
        turn = np.arange(len(at)) - np.searchsorted(at[by_place], at[by_place])
        for now in np.split(by_place[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
            found[now] = before = gather(memory, at[now], self.size)
            after = self.update(before.view(values.dtype)[:, 0], *values[now].T)
            scatter(memory, at[now], after[:, None].view(np.uint8))
        return found


def _add_halves(kind: str, a: Array, b: Array) -> Array:
    first, second = (np.ascontiguousarray(words).view(TYPES[kind]) for words in (a, b))
    total: Array = first + second
    return total.view(np.uint32)


def _swap_if_equal(old: Array, new: Array, expected: Array) -> Array:
    return np.where(old == expected, new, old)


# By the ends of gfx1250's opcodes.
ATOMICS = {
    **{f"add_{kind}": Atomic(kind, np.add) for kind in ("u32", "u64")},
    **{f"add_{kind}": Atomic(kind, np.add, synchronises=False) for kind in ("f32", "f64")},
    "sub_u32": Atomic("u32", np.subtract),
    **{f"min_{kind}": Atomic(kind, np.minimum) for kind in ("u32", "i32", "u64", "i64")},
    **{f"max_{kind}": Atomic(kind, np.maximum) for kind in ("u32", "i32", "u64", "i64")},
    **{f"and_b{size}": Atomic(f"u{size}", np.bitwise_and) for size in (32, 64)},
    **{f"or_b{size}": Atomic(f"u{size}", np.bitwise_or) for size in (32, 64)},
    **{f"xor_b{size}": Atomic(f"u{size}", np.bitwise_xor) for size in (32, 64)},
    **{f"swap_b{size}": Atomic(f"u{size}", lambda _, new: np.ascontiguousarray(new), reads=False) for size in (32, 64)},
    **{f"cmpswap_b{size}": Atomic(f"u{size}", _swap_if_equal, 2) for size in (32, 64)},
    **{f"pk_add_{kind}": Atomic("u32", partial(_add_halves, kind), synchronises=False) for kind in ("f16", "bf16")},
}
