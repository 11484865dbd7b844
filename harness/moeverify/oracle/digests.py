"""Fingerprints of outputs, by which two kernels' bits are compared without keeping either's tensors.

A checksum is a sum over elements, so it does not depend on the pieces in which an output is judged, nor on the device.
"""

import torch
from torch import Tensor

from moeverify.cases.case import stable_hash
from moeverify.memory import as_bits
from moeverify.oracle.expectation import Piece, rows_per_piece
from moeverify.oracle.output import Arrays, Output

_WORD = 1 << 64
_ROWS, _COLUMNS, _SCALES = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD


def checksum(part: Output, piece: Piece) -> Tensor:
    """Of one piece of an output, as an int64 that has wrapped round."""
    first = piece.columns.start or 0
    total = _checksum(part.values, piece.rows, first)
    return total if part.scales is None else total + _SCALES * _checksum(part.scales, piece.rows, first // part.block)


def digest(checksums: list[Tensor], dtype: torch.dtype) -> str:
    total = sum(torch.stack(checksums).tolist()) if checksums else 0
    return f"{(total + stable_hash(dtype)) % _WORD:016x}"


def digest_of_arrays(output: Arrays) -> str:
    """Of every element of every tensor."""
    checksums = []
    for number, array in enumerate(array for array in output.named.values() if array.numel()):
        matrix = as_bits(array).reshape(-1, array.shape[-1] if array.dim() > 1 else 1)
        for rows in torch.arange(len(matrix), device=array.device).split(rows_per_piece(matrix.shape[1])):
            checksums.append(_checksum(matrix[rows], rows, number << 32))
    return digest(checksums, output.values.dtype)


def _checksum(matrix: Tensor, rows: Tensor, first_column: int) -> Tensor:
    columns = torch.arange(first_column, first_column + matrix.shape[1], device=matrix.device)
    return ((as_bits(matrix) * _weights(columns, _COLUMNS)).sum(1) * _weights(rows, _ROWS)).sum()


def _weights(indices: Tensor, multiplier: int) -> Tensor:
    """They are odd, so that no change of one element can cancel."""
    mixed = (indices.long() + 1) * multiplier
    return (mixed ^ (mixed >> 29)) * multiplier | 1
