"""The router. A program holds all the logits of a few tokens, and takes the best one top_k times."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import require_shape

_SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
_LOGITS, _MOST_EXPERTS = 1 << 11, 1 << 13


def moe_router(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    score_after_top_k: bool = False,
    bias: Tensor | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = False,
    scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """(fp32 gates, int32 ids), each [T, top_k] with the best expert first. Of equal ones it takes the lowest id."""
    tokens, experts = logits.shape
    if scoring not in _SCORINGS:
        raise ValueError(f"scoring must be one of {_SCORINGS}, not {scoring!r}")
    if experts % num_groups or topk_groups > num_groups or top_k > experts // num_groups * topk_groups:
        raise ValueError(f"{topk_groups} of {num_groups} equal groups of {experts} experts do not hold {top_k}")
    if experts > _MOST_EXPERTS:
        raise NotImplementedError(f"a program holds at most {_MOST_EXPERTS} experts")
    if bias is not None:
        require_shape("bias", bias, experts)
    gates, ids = (logits.new_empty((tokens, top_k), dtype=dtype) for dtype in (torch.float32, torch.int32))
    width = max(32, triton.next_power_of_2(experts))
    rows = max(1, _LOGITS // width)
    if tokens:
        _router[(triton.cdiv(tokens, rows),)](
            *(gates, ids, (logits, *logits.stride()), bias, 0 if bias is None else bias.stride(0)),
            *(tokens, experts, top_k, num_groups, topk_groups, float(scaling_factor), int(renormalize)),
            *(scoring, score_after_top_k, rows, width, max(8, triton.next_power_of_2(top_k))),
        )
    return gates, ids


moe_router.__dict__["moeverify"] = {"op": "router", "deterministic": True}


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Padding is -Inf, whose score is 0."""
    if SCORING == "softmax":
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = powers / tl.sum(powers, 1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(logits))))
    return scores


@triton.jit
def _best(choice: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """As a column."""
    is_best = choice == tl.max(choice, 1, keep_dims=True)
    return tl.min(tl.where(is_best, expert, choice.shape[1]), 1, keep_dims=True)


@triton.jit
def _within_best_groups(
    choice: tl.tensor, expert: tl.tensor, size: tl.tensor, groups: tl.tensor, kept: tl.tensor, TOP2: tl.constexpr
) -> tl.tensor:
    group, nothing = expert // size, float("-inf")
    group_scores = tl.full(choice.shape, nothing, tl.float32)
    for index in range(groups):
        inside = tl.where(group == index, choice, nothing)
        score = tl.max(inside, 1, keep_dims=True)
        if TOP2:
            score += tl.max(tl.where(expert == _best(inside, expert), nothing, inside), 1, keep_dims=True)
        group_scores = tl.where(group == index, score, group_scores)
    for _ in range(kept):
        group_scores = tl.where(group == _best(group_scores, expert) // size, nothing, group_scores)
    return tl.where(group_scores == nothing, choice, nothing)


@triton.jit(do_not_specialize=["bias_stride", "tokens", "experts", "top_k", "groups", "kept_groups", "renormalize"])
def _router(
    gates: tl.tensor,
    ids: tl.tensor,
    logits: tl.tuple,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    groups: tl.tensor,
    kept_groups: tl.tensor,
    factor: tl.tensor,
    renormalize: tl.tensor,
    SCORING: tl.constexpr,
    AFTER_TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    expert, slot, nothing = tl.arange(0, EXPERTS)[None, :], tl.arange(0, SLOTS)[None, :], float("-inf")
    at = logits[0] + token * logits[1] + expert.to(tl.int64) * logits[2]
    scores = tl.load(at, (token < tokens) & (expert < experts), 0.0).to(tl.float32)
    if not AFTER_TOP_K:
        scores = _scores(tl.where(expert < experts, scores, nothing), SCORING)
    choice = scores
    if bias is not None:
        choice += tl.load(bias + expert.to(tl.int64) * bias_stride, expert < experts, 0.0)
    choice = tl.where(expert < experts, choice, nothing)
    if groups > 1:
        choice = _within_best_groups(choice, expert, experts // groups, groups, kept_groups, bias is not None)
    chosen, picked = tl.zeros((TOKENS, SLOTS), tl.int32), tl.zeros((TOKENS, SLOTS), tl.float32)
    for turn in range(top_k):
        best = _best(choice, expert)
        chosen = tl.where(slot == turn, best, chosen)
        picked = tl.where(slot == turn, tl.sum(tl.where(expert == best, scores, 0.0), 1, keep_dims=True), picked)
        choice = tl.where(expert == best, nothing, choice)
    if AFTER_TOP_K:
        picked = _scores(tl.where(slot < top_k, picked, nothing), SCORING)
    if renormalize != 0:
        picked /= tl.sum(picked, 1, keep_dims=True) + 1e-20
    tl.store(gates + token * top_k + slot, picked * factor, (token < tokens) & (slot < top_k))
    tl.store(ids + token * top_k + slot, chosen, (token < tokens) & (slot < top_k))
