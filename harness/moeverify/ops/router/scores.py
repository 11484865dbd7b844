"""How far a router's fp32 scores may be from the exact ones, and which choices that leaves it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_references.formats import FP32, FloatFormat, round_to
from moeverify_references.top_k import scores_of

# A few fp32 roundings. An exponential also has this error for each unit of its argument, as exp2(x * log2(e)) does.
_ERROR = 2.0**-22
# What many routers add to the sum that they divide by.
_EPSILON = 1e-20


@dataclass(frozen=True)
class Range:
    low: Tensor
    high: Tensor

    def widened(self, relative: Tensor | float, absolute: float = 0.0) -> "Range":
        margin = relative * torch.maximum(-self.low, self.high) + absolute
        return Range(self.low - margin, self.high + margin)

    def maybe_rounded(self, fmt: FloatFormat) -> "Range":
        return Range(self.low.minimum(round_to(self.low, fmt)), self.high.maximum(round_to(self.high, fmt)))

    def at(self, ids: Tensor) -> "Range":
        return Range(self.low.gather(1, ids), self.high.gather(1, ids))

    def normalized(self) -> "Range":
        """Each over its row's sum. Where that sum may be zero, the ends are NaN."""
        others_low, others_high = (end.sum(1, keepdim=True) - end for end in (self.low, self.high))
        low = (self.low / (self.low + others_high + _EPSILON)).masked_fill(
            self.low.sum(1, keepdim=True) == 0, torch.nan
        )
        return Range(low, self.high / (self.high + others_low)).widened((low.shape[1] + 4) * _ERROR)


def score_range(logits: Tensor, scoring: str) -> Range:
    exact = scores_of(logits, scoring)
    if scoring == "softmax":
        arguments = logits.abs() + 2 * logits.amax(1, keepdim=True).abs()
        found = Range(exact, exact).widened(
            torch.expm1((arguments + logits.shape[1] / 4 + 8) * _ERROR), FP32.least_normal
        )
        return Range(found.low.clamp(min=0), found.high.clamp(max=1 + _ERROR))
    # The error is absolute, because sound formulas such as (1 + tanh(x / 2)) / 2 and log(1 + exp(x)) cancel.
    power = 1 if scoring == "sigmoid" else 2
    found = Range(exact**power, exact**power).widened(4 * _ERROR, _ERROR)
    return Range(found.low.clamp(min=0) ** (1 / power), found.high ** (1 / power))


def passed_over(choice: Range, is_chosen: Tensor) -> Tensor:
    """Which of those that were not chosen certainly rank above one that was."""
    return ~is_chosen & (choice.low > choice.high.masked_fill(~is_chosen, torch.inf).amin(1, keepdim=True))


def kept_groups(groups: Range, is_used: Tensor, is_harmless: Tensor, count: int) -> Tensor:
    """The `count` groups that best excuse a choice of experts.

    They are those that it uses, then those that certainly rank above one of them. Of the rest, the best that hold no
    expert which it passed over come first, provided that they could be among the best at all.
    """
    could_be_kept = groups.high >= groups.low.topk(count).values[:, -1:]
    priority = 8 * is_used + 4 * passed_over(groups, is_used) + 2 * could_be_kept + is_harmless
    ranks = groups.high.argsort(1).argsort(1)
    return torch.zeros_like(is_used).scatter_(1, (priority * ranks.shape[1] + ranks).topk(count).indices, True)
