"""What a router may be doing wrong."""

from collections.abc import Iterator, Sequence
from functools import partialmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moeverify.ops.hypothesis import Hypothesis, convention, varied, with_fields
from moeverify.ops.router import SCORINGS
from moeverify.ops.router.scores import Range
from moeverify.outcome import Cause
from moeverify_references.formats import BF16, round_to

if TYPE_CHECKING:
    from moeverify.ops.router.problem import RouterProblem

# exp overflows fp32 above the first, and is flushed to zero below the second.
_LARGEST_ARGUMENT, _LEAST_ARGUMENT = 88.0, -80.0


def router_faults(problem: "RouterProblem") -> Iterator[Hypothesis]:
    case = problem.case
    for name in ("renormalize", "scaling_factor", "bias", "score_after_top_k"):
        if not case.is_default(name):
            unset = with_fields(problem, **{name: getattr(type(case), name)}, strided="all")
            yield Hypothesis(Cause.OPTION_IGNORED, f"{name} has no effect", unset)
    if not case.renormalize:
        words = 'the gates are renormalised. A kernel that always does can declare pinned={"renormalize": True}'
        yield Hypothesis(Cause.WRONG_GATES, words, with_fields(problem, renormalize=True))
    if case.renormalize and not case.is_default("scaling_factor"):
        words = "scaling_factor is applied before the gates are renormalised, or not at all"
        yield Hypothesis(Cause.OPTION_IGNORED, words, with_fields(problem, scaling_factor=1.0))
    if case.bias:
        biased = varied(problem, chosen_scores=lambda self, logits, ids: self.choice(logits).at(ids))
        yield Hypothesis(Cause.WRONG_BIAS, "the bias reaches the gates, and not only the choice", biased)
    for count in (1 << bits for bits in range(5, (case.E - 1).bit_length())):
        words = f"only the first {count} experts are ever chosen"
        yield Hypothesis(Cause.ROUTES_LOST, words, varied(problem, choice=partialmethod(_among_first, problem, count)))
    yield from _of_scores(problem)
    if case.num_groups > 1:
        yield from _of_groups(problem)


def _of_scores(problem: "RouterProblem") -> Iterator[Hypothesis]:
    case, logits = problem.case, problem.operands["logits"]
    for scoring in (scoring for scoring in SCORINGS if scoring != case.scoring):
        yield Hypothesis(Cause.WRONG_SCORES, f"the scores are {scoring}", with_fields(problem, scoring=scoring))
    if case.dtype == "fp32":
        rounded = problem.with_tensors({"logits": round_to(logits, BF16).float()})
        yield Hypothesis(Cause.NARROW_INTERMEDIATE, "the logits are rounded to bf16", rounded)
    elif not problem.conventions.rounds_scores:
        words = f"the scores are rounded to {case.dtype}"
        yield convention(problem, Cause.NARROW_INTERMEDIATE, words, rounds_scores=True)
    if case.scoring != "softmax":
        return
    for width in {1 << (case.E - 1).bit_length(), *(-(-case.E // tile) * tile for tile in (32, 64, 128))} - {case.E}:
        words = f"the softmax takes in {width - case.E} logits of zero, which pad the experts to {width}"
        yield Hypothesis(
            Cause.PADDING_SUMMED, words, varied(problem, scores=partialmethod(_padded_scores, problem, width))
        )
    words = "gates are NaN where the exponentials overflow or vanish, as when a token's maximum is not subtracted"
    yield Hypothesis(Cause.SPECIAL_VALUES, words, varied(problem, accepts=partialmethod(_is_right_where_tame, problem)))


def _is_right_where_tame(_: object, problem: "RouterProblem", returned: Sequence[Tensor]) -> bool:
    logits = problem.operands["logits"]
    is_tame = (logits.amax(1) < _LARGEST_ARGUMENT) & (logits.amax(1) > _LEAST_ARGUMENT)
    tame = with_fields(problem.with_tensors({"logits": logits[is_tame]}), T=int(is_tame.sum()))
    has_nan = is_tame.any() and returned[0][~is_tame].isnan().any()
    return bool(has_nan) and tame.accepts([rows[is_tame] for rows in returned])


def _among_first(_: object, problem: "RouterProblem", count: int, logits: Tensor) -> Range:
    choice = problem.choice(logits)
    return problem.within_groups(choice, torch.arange(logits.shape[1], device=logits.device) < count)


def _padded_scores(_: object, problem: "RouterProblem", width: int, logits: Tensor) -> Range:
    experts = logits.shape[1]
    scores = problem.scores(torch.nn.functional.pad(logits, (0, width - experts)))
    return Range(scores.low[:, :experts], scores.high[:, :experts])


def _of_groups(problem: "RouterProblem") -> Iterator[Hypothesis]:
    ungrouped = with_fields(problem, num_groups=1, topk_groups=1)
    yield Hypothesis(Cause.OPTION_IGNORED, "the groups have no effect", ungrouped)
    other, how = ("max", "best score") if problem.group_score == "top2" else ("top2", "best two scores")
    yield convention(problem, Cause.WRONG_GROUPS, f"a group is ranked by its {how}", group_score=other)

    def zeroed(self: "RouterProblem", choice: Range, is_kept: Tensor) -> Range:
        return Range(choice.low * is_kept, choice.high * is_kept)

    words = "the other groups' scores are set to zero, which outranks a negative score, and not to -Inf"
    unknown = varied(problem, within_groups=zeroed, used_groups=lambda self, is_chosen: is_chosen[..., 0] & False)
    yield Hypothesis(Cause.WRONG_GROUPS, words, unknown)
