"""Decoding a program, a basic block at a time as execution reaches it. `OPCODES` is all that the simulator allows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from moeverify.simulator import (
    control,
    cross_lane,
    lanewise,
    lds_instructions,
    matrix,
    memory_instructions,
    minifloats,
    tensor_copies,
)
from moeverify.simulator.assembly import EXEC, VCC, Instruction, Program
from moeverify.simulator.chips import Chip
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import Array, Decoder, Step, Waves

_FAMILIES = (control, cross_lane, lanewise, lds_instructions, matrix, memory_instructions, minifloats, tensor_copies)
_DECODERS: dict[str, Decoder] = {opcode: decode for family in _FAMILIES for opcode, decode in family.DECODERS.items()}
# Whether each wave takes the branch.
_BRANCHES: dict[str, Callable[[Waves], Any]] = {
    "s_branch": lambda waves: np.ones(1, np.bool_),
    "s_cbranch_scc0": lambda waves: ~waves.scc[:, 0],
    "s_cbranch_scc1": lambda waves: waves.scc[:, 0],
    "s_cbranch_vccz": lambda waves: ~waves.mask(VCC).any(axis=1),
    "s_cbranch_vccnz": lambda waves: waves.mask(VCC).any(axis=1),
    "s_cbranch_execz": lambda waves: ~waves.mask(EXEC).any(axis=1),
    "s_cbranch_execnz": lambda waves: waves.mask(EXEC).any(axis=1),
}
_BARRIERS = ("s_barrier", "s_barrier_wait")
_END = "s_endpgm"
OPCODES = frozenset([*_DECODERS, *_BRANCHES, *_BARRIERS, _END])

# By the start of an opcode, the field of `Counters` that it adds to. Waits and branches count in none.
_COUNTED_AS = {
    ("v_mfma", "v_wmma"): "matrix_instructions",
    ("ds_",): "lds_instructions",
    ("global_", "buffer_", "scratch_", "tensor_", "s_load"): "memory_instructions",
    ("v_",): "vector_instructions",
    ("s_",): "scalar_instructions",
}


class Decoded(NamedTuple):
    step: Step
    # See `Instruction.needs`.
    needs: int
    counted_as: str | None


@dataclass
class Block:
    # Each with its source line.
    instructions: list[tuple[Decoded, str]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # Where waves go on, and where those go that take the branch with which it ends.
    following: int = 0
    target: int = 0
    is_taken: Callable[[Waves], Array] | None = None
    ends_in_barrier: bool = False


@lru_cache(maxsize=2**16)
def decoded(text: str, chip: Chip, is_inline: bool = False) -> Decoded:
    """Kernels have many lines in common, so this is remembered."""
    halves = [Instruction(half, chip, is_inline) for half in text.split(" :: ")]
    steps, first = [_step(half) for half in halves], halves[0]
    step = lanewise.issued_together(steps[0], first.operands[0], steps[1]) if len(steps) > 1 else steps[0]
    counted = (name for starts, name in _COUNTED_AS.items() if first.opcode.startswith(starts))
    return Decoded(step, first.needs | halves[-1].needs, None if first.opcode in control.DECODERS else next(counted))


def _step(instruction: Instruction) -> Step:
    if instruction.opcode not in _DECODERS:
        raise Unsupported(f"the instruction {instruction.opcode}")
    step = _DECODERS[instruction.opcode](instruction)
    if instruction.modifiers:
        raise Unsupported(f"the modifier {next(iter(instruction.modifiers))} of {instruction.opcode}")
    return step


class Blocks:
    """By the index of their first line."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._known: dict[int, Block] = {}
        self._opcodes = [line.text.partition(" ")[0] for line in program.lines]
        # Waves that have parted meet again at these.
        self._meetings = {index for label, index in program.labels.items() if label.startswith(".LBB")}
        # For each line, whether a wave that is there has nothing left to do.
        self.is_end = np.zeros(len(self._opcodes) + 1, np.bool_)
        for index in (index for index, opcode in enumerate(self._opcodes) if opcode == _END):
            self.is_end[index] = True
            while index and program.lines[index - 1].text in ("s_nop 0", "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)"):
                index -= 1
                self.is_end[index] = True

    def __getitem__(self, start: int) -> Block:
        if start not in self._known:
            self._known[start] = self._block(start)
        return self._known[start]

    def _block(self, start: int) -> Block:
        block = Block()
        for index in range(start, len(self._opcodes)):
            block.following = index + 1
            try:
                is_last = self._add(block, index)
            except Unsupported as refusal:
                raise Unsupported(f"{refusal} (at {self.program.lines[index].source})") from None
            if is_last or self.is_end[index + 1] or index + 1 in self._meetings:
                return block
        raise Unsupported("code that runs past its last instruction")

    def _add(self, block: Block, index: int) -> bool:
        """Returns whether the line ends the block."""
        line, opcode, chip = self.program.lines[index], self._opcodes[index], self.program.chip
        if opcode in _BARRIERS:
            control.check_workgroup_barrier(Instruction(line.text, chip))
            block.ends_in_barrier = True
        elif opcode in _BRANCHES:
            label = line.text.partition(" ")[2]
            if label not in self.program.labels:
                raise Unsupported(f"a branch to {label}")
            block.is_taken, block.target = _BRANCHES[opcode], self.program.labels[label]
        else:
            instruction = decoded(line.text, chip, line.is_inline)
            block.instructions.append((instruction, line.source))
            block.counts.update([instruction.counted_as] if instruction.counted_as else [])
            return False
        return True
