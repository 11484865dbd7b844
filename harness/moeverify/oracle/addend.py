"""A result that is added to what the caller's buffer holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.summation import Sums
from moeverify_references.formats import FORMAT_OF_DTYPE, FP32

# A drawn addend is a few of these, which is about as large as most results.
_QUANTUM = 0.25
# In units of fp32's rounding, the most that a matrix core loses of its running sum for each term that it takes.
_LOSS_PER_TERM = 4


def draw_addend(draws: Draws, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return draws.nonzero("addend", 15, *shape).to(dtype) * _QUANTUM


@dataclass(frozen=True)
class AddingToOutput:
    """A kernel may add the finished result, or begin its sum of `terms` from the addend."""

    terms: int
    # How many parts may be added in the output's dtype, one by one.
    narrow_additions: int
    # Whether the result may be rounded to the output's dtype before it is added.
    may_round_first: bool
    # For each column or for all, a power of two that divides every term, or 0.
    quantum: Tensor

    def to(self, addend: Tensor, pieces: Iterable[Piece]) -> Iterator[Piece]:
        fmt, matrix = FORMAT_OF_DTYPE[addend.dtype], addend.flatten(0, -2)
        quantum = self.quantum.min().clamp(max=_QUANTUM)
        for piece in (part for whole in pieces for part in whole.with_estimates(matrix.shape[1])):
            assert piece.estimate is not None
            y, held = piece.estimate, matrix[:, piece.columns][piece.rows].double()
            if self.may_round_first:
                y = y.maybe_rounded(fmt)
            size = (held.abs() + y.largest) * (y.largest > 0)
            inexact = Sums(size, size, size, size, quantum).inexact_magnitude()
            total = Estimate(y.value + held, y.low + held, y.high + held, y.drift, y.noise)
            total = total.widened(
                FP32.unit_roundoff * (inexact + _LOSS_PER_TERM * self.terms * held.abs() * (inexact > 0))
            )
            if self.narrow_additions:
                # Where the result's own bound found its partial sums exact, they are no larger than this.
                partial_sums = self.quantum.max() * 4 / fmt.unit_roundoff
                total = total.widened(self.narrow_additions * fmt.unit_roundoff * (size + partial_sums * (size > 0)))
            yield replace(piece, estimate=total)
