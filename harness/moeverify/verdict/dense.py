"""An expectation as whole tensors, for a person to look at or a script to compare with."""

from collections.abc import Iterable

import torch
from torch import Tensor

from moeverify.verdict.allowed import compare
from moeverify.verdict.expectation import Piece
from moeverify.verdict.output import Output, OutputForm


def in_full(output: Output, form: OutputForm, pieces: Iterable[Piece]) -> dict[str, Tensor]:
    """`expected`, the `low` and `high` ends of what is allowed, and the masks `judged` and `wrong`.

    For MXFP8 those ends are under the output's own scales, and `least_scale` and `most_scale` are there too.
    """
    dense: dict[str, Tensor] = {}
    dtypes = {"expected": torch.float64, "low": torch.float64, "high": torch.float64}
    dtypes |= {"judged": torch.bool, "wrong": torch.bool}
    if output.scales is not None:
        dtypes |= {"least_scale": torch.uint8, "most_scale": torch.uint8}
    for name, dtype in dtypes.items():
        dense[name] = torch.zeros((form.rows, form.width), dtype=dtype, device=form.device)
    for piece in (part for whole in pieces for part in whole.with_estimates(form.width)):
        assert piece.estimate is not None
        found = compare(piece.estimate, output.part(piece.rows, piece.columns))
        wrong, scale_range = ~found.right, (found.scale_codes or ())[1:]
        figures = (piece.estimate.value, found.low, found.high, torch.ones_like(wrong), wrong, *scale_range)
        for tensor, figure in zip(dense.values(), figures, strict=True):
            tensor[piece.rows, piece.columns] = figure.to(tensor.dtype)
    return {name: tensor.reshape(*form.axes.values()) for name, tensor in dense.items()}
