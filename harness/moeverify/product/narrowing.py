"""The ways in which a kernel may lose bits that it should keep."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.formats.quantizer import Rounding, overflowed, truncated
from moeverify.oracle.estimate import Estimate
from moeverify.outcome import Cause
from moeverify_references.formats import BF16, FP16, FloatFormat, round_to

# Every order of so many terms takes 2**this partial sums.
MOST_TERMS_IN_ANY_ORDER = 8

DECLARE_ACCUMULATION = 'A kernel that does that on purpose can declare accumulate="output"'


@dataclass(frozen=True)
class Narrowing:
    cause: Cause
    words: str
    rounding: Rounding
    fmt: FloatFormat

    def __call__(self, values: Tensor) -> Tensor:
        return overflowed(self.rounding(values, self.fmt), self.fmt)

    def is_rounding_to(self, fmt: FloatFormat) -> bool:
        return self.rounding is round_to and self.fmt == fmt

    def of(self, estimate: Estimate) -> Estimate:
        return between(self(estimate.low), self(estimate.high))


NARROWINGS = (
    Narrowing(Cause.NARROW_INTERMEDIATE, "rounded to bf16", round_to, BF16),
    Narrowing(Cause.NARROW_INTERMEDIATE, "rounded to fp16", round_to, FP16),
    Narrowing(Cause.TRUNCATION, "truncated to bf16", truncated, BF16),
)


def between(low: Tensor, high: Tensor) -> Estimate:
    """An estimate of which only the interval is known."""
    radius = (high - low) / 2
    return Estimate((low + high) / 2, low, high, radius, torch.zeros_like(radius))


Summation = Callable[[Sequence[Estimate], FloatFormat], Estimate]


def narrow_summations(terms: int) -> Iterator[tuple[str, Summation]]:
    """Ways to add partial sums in a narrow format. Each description takes the format's name."""
    yield "each is rounded to {0} before they are added", _of_rounded_terms
    yield "the running sum is rounded to {0} after each", _with_rounded_running_sum
    yield "each is rounded to {0} and added in {0}", in_order
    if 2 < terms <= MOST_TERMS_IN_ANY_ORDER:
        yield "each is rounded to {0} and added in {0}, in any order", in_any_order


def in_order(terms: Sequence[Estimate], fmt: FloatFormat) -> Estimate:
    return _with_rounded_running_sum([*(_rounded(term, fmt) for term in terms), _zero(terms)], fmt)


def in_any_order(terms: Sequence[Estimate], fmt: FloatFormat) -> Estimate:
    """As atomics add them. Rounding is monotonic, so an extreme sum comes from an extreme sum of one term fewer."""
    # The least sum is the negated greatest sum of the negated terms.
    addends = [round_to(torch.stack((-term.low, term.high)), fmt) for term in terms]
    greatest = {0: torch.zeros_like(addends[0])}
    for _ in addends:
        larger: dict[int, Tensor] = {}
        for subset, total in greatest.items():
            for index, addend in enumerate(addends):
                if (grown := subset | 1 << index) != subset:
                    larger[grown] = torch.maximum(larger[grown], total + addend) if grown in larger else total + addend
        greatest = {subset: round_to(total, fmt) for subset, total in larger.items()}
    ((negated_low, high),) = greatest.values()
    return between(-negated_low, high)


def _of_rounded_terms(terms: Sequence[Estimate], fmt: FloatFormat) -> Estimate:
    low, high = (round_to(torch.stack([getattr(term, end) for term in terms]), fmt).sum(0) for end in ("low", "high"))
    return between(low, high)


def _with_rounded_running_sum(terms: Sequence[Estimate], fmt: FloatFormat) -> Estimate:
    low = high = _zero(terms).value
    for term in terms:
        low, high = round_to(low, fmt) + term.low, round_to(high, fmt) + term.high
    return between(low, high)


def _rounded(term: Estimate, fmt: FloatFormat) -> Estimate:
    return between(round_to(term.low, fmt), round_to(term.high, fmt))


def _zero(terms: Sequence[Estimate]) -> Estimate:
    return Estimate.exactly(torch.zeros_like(terms[0].value))
