"""The router: from each token's logits to its experts and their gates."""

import torch
from torch import Tensor


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    match scoring:
        case "softmax":
            return logits.softmax(1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrtsoftplus":
            return torch.logaddexp(logits, torch.zeros_like(logits)).sqrt()
    raise ValueError(f"unknown scoring {scoring!r}; choose from softmax, sigmoid, sqrtsoftplus")


def router(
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
    """(float64 gates, int32 ids), each [T, top_k]. A group ranks by its best expert or, with a bias, its best two."""
    logits = logits.double()
    scores = logits if score_after_top_k else scores_of(logits, scoring)
    choice = scores if bias is None else scores + bias
    if num_groups > 1:
        by_group = torch.unflatten(choice, 1, (num_groups, logits.shape[1] // num_groups))
        best = by_group.topk(1 if bias is None else 2).values.sum(2).topk(topk_groups).indices
        is_kept = torch.zeros_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best, True)
        choice = by_group.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    ids = choice.topk(top_k).indices
    gates = scores.gather(1, ids)
    if score_after_top_k:
        gates = scores_of(gates, scoring)
    if renormalize:
        gates = gates / gates.sum(1, keepdim=True)
    return gates * scaling_factor, ids.int()
