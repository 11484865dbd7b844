"""What other projects' acceptance rules would say of an output. They never affect a verdict."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.formats.quantizer import ROUTE_OUT_RULE
from moeverify.oracle.expectation import Piece, rows_per_piece
from moeverify.oracle.output import Output
from moeverify_references.formats import round_to
from moeverify_references.route_out import decode_route_out, encode_route_out

Pairs = Callable[[], Iterable[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class PeerMetrics:
    has_nan: bool
    # The share of elements further than 0.01 + 0.01 |actual| from the reference.
    mismatch_fraction: float
    logits_diff: float
    cosine: float
    # Of |error| / max(|reference|, rms of the reference).
    max_relative: float
    rms_relative: float

    @staticmethod
    def of(pairs: Pairs) -> "PeerMetrics":
        """`pairs` yields (reference, actual) in pieces, and is called twice."""
        count, nans, far, errors, xx, yy, xy = sum(
            (_totals(x, y).cpu() for x, y in pairs()), torch.zeros(7, dtype=torch.float64)
        )
        floor = math.sqrt(xx / count) if xx else 1.0
        ratios = ((x - y).abs() / x.abs().clamp(min=floor) for x, y in pairs())
        largest, squares = torch.tensor([[0, 0], *([r.max(), r.square().sum()] for r in ratios)]).double().T
        return PeerMetrics(
            bool(nans),
            float(far / count),
            float(errors / (xx + yy)),
            float(xy / (xx * yy).sqrt()) if errors else 1.0,
            float(largest.max()),
            math.sqrt(squares.sum() / count.clamp(min=1)),
        )

    def accepted_by(self, by_cosine: bool) -> dict[str, bool]:
        """aiter judges its wgrad by cosine alone, and its two stages by the other figures."""
        two_stage = not self.has_nan and not (self.mismatch_fraction > 0 and self.logits_diff > 0.01)
        return {
            "aiter": self.cosine > 0.999 if by_cosine else two_stage,
            "triton_kernels": self.max_relative <= 0.03 and self.rms_relative <= 0.004,
        }


def paired_with_reference(output: Output, pieces: Iterable[Piece]) -> Iterator[tuple[Tensor, Tensor]]:
    """The peers round their reference to the output's format before they compare."""
    fmt = output.format
    for piece in pieces:
        if piece.estimate is None:
            for rows in piece.rows.split(rows_per_piece(output.values.shape[-1])):
                actual = output.part(rows, piece.columns).values.double()
                yield torch.zeros_like(actual), actual
            continue
        part, value = output.part(piece.rows, piece.columns), piece.estimate.value
        if part.scales is None:
            yield round_to(value, fmt), part.values.double()
        elif part.quantizer.rule == ROUTE_OUT_RULE:
            stored = torch.cat((part.values.view(torch.uint8), part.scales), -1)
            yield decode_route_out(encode_route_out(value)), decode_route_out(stored)
        else:
            yield part.quantizer.saturating().nearest(value)[2], part.quantizer.decoded(part.values, part.scales)


def _totals(x: Tensor, y: Tensor) -> Tensor:
    far = ~torch.isclose(x, y, rtol=0.01, atol=0.01)
    terms = (torch.ones_like(x), y.isnan(), far, (x - y).square(), x.square(), y.square(), x * y)
    return torch.stack([term.sum().double() for term in terms])
