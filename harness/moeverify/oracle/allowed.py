"""The stored values that an estimate allows, once the output's own rounding is applied."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.formats.amax_quantizer import AmaxQuantizer
from moeverify.formats.quantizer import Quantizer
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import Output, OutputForm
from moeverify.oracle.requantized import AmaxRequantized, Requantized
from moeverify_references import decode
from moeverify_references.formats import BF16, FP32, spacing

_SUBNORMAL_ROUNDINGS = 4 * FP32.least_normal * FP32.unit_roundoff


@dataclass(frozen=True)
class ElementCheck:
    """`actual` must lie in [low, high]. `rounding` is the most that the final rounding can have moved it."""

    estimate: Estimate
    actual: Tensor
    low: Tensor
    high: Tensor
    rounding: Tensor
    # Per element: the block's scale, and the least and the most that the rule allows. E8M0 scales are codes here.
    scale_codes: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def right(self) -> Tensor:
        """Only true comparisons pass, so NaN fails unless the reference is NaN too."""
        actual = self.actual
        right = ((actual >= self.low) & (actual <= self.high)) | (self.estimate.value.isnan() & actual.isnan())
        if self.scale_codes is not None:
            code, least, most = self.scale_codes
            right &= (code >= least) & (code <= most)
        return right

    @property
    def error(self) -> Tensor:
        """0 where it is not finite."""
        return (self.actual - self.estimate.value).nan_to_num(0, 0, 0)

    @property
    def bound_share(self) -> Tensor:
        return (self.error.abs() / (self.estimate.radius + self.rounding)).nan_to_num(0, 0)


def compare(estimate: Estimate, part: Output, quantizer: Quantizer | None = None) -> ElementCheck:
    """A hypothesis may give another quantiser than the output's own."""
    quantizer = quantizer or part.quantizer
    if part.scales is not None and isinstance(quantizer, AmaxQuantizer):
        return _compare_amax_scaled(estimate, part.values, part.scales, quantizer)
    if part.scales is not None:
        return _compare_scaled(estimate, part.values, part.scales, quantizer)
    actual, estimate = part.values.double(), _maybe_flushed(estimate)
    low, high = quantizer.rounded(estimate.low), quantizer.rounded(estimate.high)
    # By the spacing at zero, a wrong zero would outweigh every other error.
    size = torch.where(actual == 0, estimate.value, actual).nan_to_num(0, 0, 0)
    return ElementCheck(estimate, actual, low, high, spacing(size, quantizer.fmt) / 2)


def _compare_scaled(estimate: Estimate, codes: Tensor, scales: Tensor, quantizer: Quantizer) -> ElementCheck:
    """The scale must be the rule's for some permitted block maximum, and the elements rounded under it."""
    estimate = _maybe_flushed(estimate.maybe_rounded(BF16))
    found, per_element = Requantized(estimate.low, estimate.high, quantizer), quantizer.per_element
    # In a free block any finite scale will do, if the decoded values are as close as those under the rule's own.
    least, most = torch.where(found.is_free, 0, found.least), torch.where(found.is_free, 254, found.most)
    scale = found.scale(torch.where(found.is_free, found.most, scales.clamp(found.least, found.most)))
    (low, high), closeness, is_free = found.under(scale), found.closeness(scale), per_element(found.is_free)
    actual = decode(codes, quantizer.fmt) * found.scale(scales)
    return ElementCheck(
        estimate,
        actual,
        torch.where(is_free, estimate.low - closeness, low),
        torch.where(is_free, estimate.high + closeness, high),
        torch.where(is_free, closeness, spacing(actual.nan_to_num(0, 0, 0) / scale, quantizer.fmt) / 2 * scale),
        (per_element(scales), per_element(least), per_element(most)),
    )


def _compare_amax_scaled(estimate: Estimate, values: Tensor, scales: Tensor, quantizer: AmaxQuantizer) -> ElementCheck:
    estimate = _maybe_flushed(estimate.maybe_rounded(BF16))
    found, per_element = AmaxRequantized(estimate.low, estimate.high, quantizer), quantizer.per_element
    least, most = found.least.masked_fill(found.is_free, 0), found.most.masked_fill(found.is_free, FP32.largest)
    scale_range = per_element(scales.double()), per_element(least), per_element(most)
    return ElementCheck(estimate, quantizer.decoded(values, scales), *found.hull(), found.closeness(), scale_range)


def allowed_in_words(low: float, high: float) -> str:
    return f"only {low:.9g}" if low == high else f"{low:.9g} to {high:.9g}"


def _maybe_flushed(estimate: Estimate) -> Estimate:
    """A subnormal fp32 result may be flushed to zero, or keep only the few bits that it has."""
    tiny = (estimate.least < FP32.least_normal) & (estimate.largest > 0)
    return Estimate(
        estimate.value,
        torch.where(tiny, (estimate.low - _SUBNORMAL_ROUNDINGS).clamp(max=0), estimate.low),
        torch.where(tiny, (estimate.high + _SUBNORMAL_ROUNDINGS).clamp(min=0), estimate.high),
        estimate.drift + torch.where(tiny, estimate.value.abs().clamp(max=FP32.least_normal), 0.0),
        estimate.noise,
    )


def in_full(output: Output, form: OutputForm, pieces: Iterable[Piece]) -> dict[str, Tensor]:
    """An expectation as whole tensors, for a person to look at or a script to compare with.

    They are `expected`, the `low` and `high` ends of what is allowed, and the masks `judged` and `wrong`.
    With scales, `least_scale` and `most_scale` are there too. For MXFP8 the ends are under the output's own.
    """
    dense: dict[str, Tensor] = {}
    dtypes = {"expected": torch.float64, "low": torch.float64, "high": torch.float64}
    dtypes |= {"judged": torch.bool, "wrong": torch.bool}
    if output.scales is not None:
        dtype = torch.float64 if output.scales.is_floating_point() else torch.uint8
        dtypes |= {"least_scale": dtype, "most_scale": dtype}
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
