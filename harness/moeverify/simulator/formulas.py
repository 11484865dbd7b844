"""An instruction that computes each lane's results from that lane's sources, described as data.

A signature such as `u32 scc = u32 u32` gives the types of the results and then of the sources, in the order in which
they are written. Some are not written: `scc` is the scalar condition, `lane` the lane's number, `f32@old` what the
destination held, and `u64@exec` a register that the opcode implies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Formula:
    results: tuple[str, ...]
    sources: tuple[str, ...]
    # Takes and gives arrays. With several results it gives a tuple.
    compute: Callable[..., Any]
    # A modifier whose number is passed before the sources.
    parameter: str | None = None
    # Whether `clamp` makes its integer result saturate.
    can_saturate: bool = False
    # Whether a 16-bit result on gfx9 leaves the rest of its register alone. On gfx1250 every one does.
    keeps_other_half: bool = False


class Formulas(dict[str, Formula]):
    """By opcode."""

    def define(self, opcodes: str, signature: str, compute: Callable[..., Any], **traits: Any) -> None:
        """Several opcodes are mostly gfx9's and gfx1250's spellings of one instruction."""
        results, sources = signature.split("=")
        formula = Formula(tuple(results.split()), tuple(sources.split()), compute, **traits)
        self.update(dict.fromkeys(opcodes.split(), formula))
