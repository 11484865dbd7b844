"""What is expected of an output, in pieces small enough to hold in float64."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from moeverify.oracle.estimate import Estimate

PIECE_ELEMENTS = 1 << 22

Item = TypeVar("Item")


@dataclass(frozen=True)
class Piece:
    """Some rows of the output, seen as a matrix. With no estimate they must be exactly zero."""

    rows: Tensor
    estimate: Estimate | None
    columns: slice = field(default_factory=lambda: slice(None))

    def with_estimates(self, width: int) -> Iterator["Piece"]:
        """Itself, or its zeros spelt out. The output's rows are `width` long."""
        if self.estimate is not None:
            yield self
            return
        for rows in self.rows.split(rows_per_piece(width)):
            zeros = rows.new_zeros((len(rows), len(range(width)[self.columns])), dtype=torch.float64)
            yield Piece(rows, Estimate.exactly(zeros), self.columns)


def zero_pieces(rows: Tensor, width: int) -> Iterator[Piece]:
    if len(rows):
        # These need no float64 copies, so they can be larger.
        yield from (Piece(part, None) for part in rows.split(32 * rows_per_piece(width)))


def only_rows(pieces: Iterable[Piece], chosen: Tensor) -> Iterator[Piece]:
    """`chosen` is a mask over all the output's rows."""
    for piece in pieces:
        if (kept := chosen[piece.rows]).all():
            yield piece
        elif kept.any():
            yield Piece(piece.rows[kept], piece.estimate and piece.estimate.rows(kept), piece.columns)


def rows_per_piece(width: int) -> int:
    return max(1, PIECE_ELEMENTS // width)


def in_batches(items: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
    """Group (item, its number of elements) into at most a piece each, because every launch has a fixed cost."""
    batch: list[Item] = []
    elements = 0
    for item, size in items:
        if batch and elements + size > PIECE_ELEMENTS:
            yield batch
            batch, elements = [], 0
        batch.append(item)
        elements += size
    if batch:
        yield batch
