"""The packed routing layout: (slot << 24) | token and its gate, grouped by expert in padded blocks."""

import torch
from torch import Tensor

from moeverify_kernels.arguments import require_shape
from moeverify_kernels.counting_sort import check_routing, sort_by_expert

_SLOT_SHIFT = 24
_MOST_SLOTS = 127


def moe_sort(
    topk_ids: Tensor, topk_weights: Tensor, num_experts: int, block_size_m: int = 32, expert_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids).

    Routes to an expert whose `expert_mask` is 0 vanish, and the other experts are numbered without it.
    """
    check_routing(topk_ids, num_experts, block_size_m)
    tokens, top_k = topk_ids.shape
    require_shape("topk_weights", topk_weights, tokens, top_k)
    if top_k > num_experts:
        raise ValueError(f"top_k must be at most num_experts = {num_experts}, not {top_k}")
    if top_k > _MOST_SLOTS or tokens >= 1 << _SLOT_SHIFT:
        raise NotImplementedError(f"packed ids hold at most {_MOST_SLOTS} slots and 2**{_SLOT_SHIFT} - 1 tokens")
    length = tokens * top_k + num_experts * block_size_m - top_k
    ids = topk_ids.new_full((length,), top_k << _SLOT_SHIFT | tokens, dtype=torch.int32)
    weights = ids.new_zeros(length, dtype=torch.float32)
    block_experts, counts = ids.new_full((-(-length // block_size_m),), -1), ids.new_full((2,), tokens)
    sort_by_expert(topk_ids, topk_weights, expert_mask, num_experts, block_size_m, ids, weights, block_experts, counts)
    return ids, weights, block_experts, counts


moe_sort.__dict__["moeverify"] = {"op": "sort", "deterministic": True, "accepts": ["large_ids"]}
