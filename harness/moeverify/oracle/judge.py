"""One output against its expectation. There is no allowance for outliers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from moeverify.memory import as_bits
from moeverify.oracle.allowed import ElementCheck, allowed_in_words, compare
from moeverify.oracle.digests import checksum, digest
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import Output, OutputForm
from moeverify.oracle.statistics import Moments, Sampling, moments
from moeverify.outcome import Accuracy, Finding, Status
from moeverify_references.formats import FP32


@dataclass(frozen=True)
class Judgement:
    """What the oracle says of one output. It passes if there is no complaint."""

    accuracy: Accuracy
    complaint: str | None
    # The reference is not zero by design, yet zeros would have passed.
    blind: bool
    # It is zero by design.
    is_zero: bool = False
    # Of the judged elements' bits, and of the answer that they were held against.
    output_digest: str | None = None
    reference_digest: str | None = None


def judge(output: Output, form: OutputForm, pieces: Iterable[Piece], sampling: Sampling | None) -> Judgement:
    """`sampling` is None if the data is not random."""
    tally = _Tally(output, form)
    for piece in pieces:
        tally.add(piece)
    return tally.verdict(sampling)


def differing_elements(first: Output, second: Output, pieces: Iterable[Piece]) -> int:
    """How many of the judged elements differ in their bits."""
    if first.values.dtype != second.values.dtype:
        return first.values.numel()
    count = 0
    for piece in pieces:
        if piece.estimate is not None:
            mine, theirs = first.part(piece.rows, piece.columns), second.part(piece.rows, piece.columns)
            differs = as_bits(mine.values) != as_bits(theirs.values)
            if mine.scales is not None and theirs.scales is not None:
                differs |= mine.quantizer.per_element(mine.scales != theirs.scales)
            count += int(differs.sum())
    return count


@dataclass
class _Tally:
    output: Output
    form: OutputForm
    judged: int = 0
    wrong: int = 0
    not_finite: int = 0
    estimated: int = 0
    told_from_zero: int = 0
    squared_error: float = 0.0
    squared_reference: float = 0.0
    bound_share: float = 0.0
    moments: Moments = field(default_factory=Moments)
    worst: tuple[float, str] = (-1.0, "")
    checksums: list[torch.Tensor] = field(default_factory=list)

    def add(self, piece: Piece) -> None:
        part = self.output.part(piece.rows, piece.columns)
        if piece.estimate is not None:
            self.estimated += part.values.numel()
            self._compare(piece, piece.estimate, part)
        elif not part.values.any():
            self.judged += part.values.numel()
        else:
            for small in piece.with_estimates(self.form.width):
                assert small.estimate is not None
                self._compare(small, small.estimate, self.output.part(small.rows, small.columns))

    def _compare(self, piece: Piece, estimate: Estimate, part: Output) -> None:
        self.checksums.append(checksum(part, piece))
        found = compare(estimate, part)
        value, actual, right, error, share = estimate.value, found.actual, found.right, found.error, found.bound_share
        figures = (
            (~right).sum(),
            (~right & ~actual.isfinite()).sum(),
            ((found.low > 0) | (found.high < 0)).sum(),
            error.square().sum(),
            value.nan_to_num().square().sum(),
            share.max(),
            value.nan_to_num().abs().max(),
        )
        read = torch.cat((torch.stack([figure.double() for figure in figures]), moments(found))).tolist()
        wrong, not_finite, told_from_zero, squared_error, squared_reference, worst_share, largest, *sums = read
        if largest > (part.format.largest if part.scales is None else FP32.largest):
            raise Finding(Status.INVALID, f"the reference reaches {largest:.3g}, which the output cannot hold")
        self.judged += actual.numel()
        self.wrong += int(wrong)
        self.not_finite += int(not_finite)
        self.told_from_zero += int(told_from_zero)
        self.squared_error += squared_error
        self.squared_reference += squared_reference
        self.bound_share = max(self.bound_share, worst_share)
        self.moments = self.moments.plus(sums)
        if wrong:
            badness = torch.where(right, -1.0, torch.where(actual.isfinite(), share, math.inf))
            row, column = divmod(int(badness.argmax()), badness.shape[1])
            if float(badness[row, column]) > self.worst[0]:
                self.worst = (float(badness[row, column]), self._describe(piece, found, row, column))

    def _describe(self, piece: Piece, found: ElementCheck, row: int, column: int) -> str:
        place = self.form.place(int(piece.rows[row]), column + (piece.columns.start or 0))
        actual, value, low, high = (
            float(tensor[row, column]) for tensor in (found.actual, found.estimate.value, found.low, found.high)
        )
        text = f"at ({place}): got {actual:.9g}, reference {value:.9g}, allowed {allowed_in_words(low, high)}"
        if found.scale_codes is not None:
            code, least, most = (float(tensor[row, column]) for tensor in found.scale_codes)
            if not least <= code <= most:
                what = "scale" if found.scale_codes[0].is_floating_point() else "scale code"
                text += f"; its {what} is {code:.9g}, not {allowed_in_words(least, most).removeprefix('only ')}"
        return text

    def verdict(self, sampling: Sampling | None) -> Judgement:
        rms, bias, gain = self.moments.shares(sampling) if sampling else (0.0, 0.0, 0.0)
        accuracy = Accuracy(
            elements=self.judged,
            wrong=self.wrong,
            bound_share=self.bound_share,
            rms_share=rms,
            bias_share=max(bias, gain),
            relative_l2=math.sqrt(self.squared_error / self.squared_reference) if self.squared_reference else 0.0,
        )
        is_zero = not self.estimated  # A piece without an estimate is zero by design.
        digests = digest(self.checksums, self.output.values.dtype), f"{self.judged} {self.squared_reference:.9g}"
        is_blind = not is_zero and not self.told_from_zero
        return Judgement(accuracy, self._complaint(rms, bias, gain), is_blind, is_zero, *digests)

    def _complaint(self, rms: float, bias: float, gain: float) -> str | None:
        if self.wrong:
            not_finite = f" ({self.not_finite} of them NaN or Inf)" if self.not_finite else ""
            return f"{self.wrong} of {self.judged} elements are wrong{not_finite}; the worst is {self.worst[1]}"
        for name, share in (("bias", bias), ("RMS error", rms)):
            if share > 1:
                return f"every element is within its bound, but the {name} is {share:.3g} times its limit"
        if gain > 1:
            error = abs(self.moments.gain_error)
            off = f"{error:.2%} too {'small' if self.moments.gain_error < 0 else 'large'}"
            return f"every element is within its bound, but as a whole it is {off}, where {error / gain:.2%} is allowed"
        return None
