"""The aligned routing layout: flat route ids, grouped by expert in padded blocks."""

import torch
from torch import Tensor

from moeverify_kernels.counting_sort import check_routing, sort_by_expert


def moe_align(topk_ids: Tensor, num_experts: int, block_size_m: int = 64) -> tuple[Tensor, Tensor, Tensor]:
    """(sorted_token_ids, expert_ids, num_tokens_post_padded). Beyond the total they hold the sentinel and -1."""
    check_routing(topk_ids, num_experts, block_size_m)
    length = topk_ids.numel() + num_experts * (block_size_m - 1)
    ids = topk_ids.new_full((length,), topk_ids.numel(), dtype=torch.int32)
    block_experts, total = ids.new_full((-(-length // block_size_m),), -1), ids.new_empty(1)
    sort_by_expert(topk_ids, None, None, num_experts, block_size_m, ids, None, block_experts, total)
    return ids, block_experts, total


moe_align.__dict__["moeverify"] = {"op": "align", "deterministic": True, "accepts": ["large_ids", "duplicate_ids"]}
