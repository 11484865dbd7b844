"""The two sorted routing layouts. Route (t, j) has the flat id t * top_k + j."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

SLOT_SHIFT = 24


class AlignedRoutes(NamedTuple):
    """The layout of moe_align_block_size: flat route ids, padded with T * top_k."""

    sorted_token_ids: Tensor
    expert_ids: Tensor
    num_tokens_post_padded: Tensor


class SortedRoutes(NamedTuple):
    """The layout of moe_sorting: ids packed as (j << 24) | t, padded with (top_k << 24) | T."""

    sorted_ids: Tensor
    sorted_weights: Tensor
    sorted_expert_ids: Tensor
    num_valid_ids: Tensor


def routes_by_expert(topk_ids: Tensor, num_experts: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has routes, with their flat ids, ascending. An id that is no expert drops out."""
    routes, counts = _grouped(topk_ids, num_experts)
    for expert, group in enumerate(routes.split(counts.tolist())):
        if len(group):
            yield expert, group


def align_routes(topk_ids: Tensor, num_experts: int, block_size: int) -> AlignedRoutes:
    total = topk_ids.numel()
    length = total + num_experts * (block_size - 1)
    routes, rows, block_experts = _in_padded_blocks(topk_ids, num_experts, block_size)
    ids = routes.new_full((length,), total)
    ids[rows] = routes
    return AlignedRoutes(
        ids.int(),
        _padded_block_map(block_experts, length, block_size),
        ids.new_tensor([len(block_experts) * block_size], dtype=torch.int32),
    )


def sort_routes(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    block_size: int,
    expert_mask: Tensor | None = None,
    num_local_tokens: int | None = None,
) -> SortedRoutes:
    """With `expert_mask`, routes to masked experts vanish and the others are numbered without them."""
    tokens, top_k = topk_ids.shape
    routed_tokens = tokens if num_local_tokens is None else num_local_tokens
    length = tokens * top_k + num_experts * block_size - top_k
    local_ids = topk_ids if expert_mask is None else _local_ids(topk_ids, expert_mask)
    routes, rows, block_experts = _in_padded_blocks(local_ids[:routed_tokens], num_experts, block_size)
    ids = routes.new_full((length,), (top_k << SLOT_SHIFT) | tokens)
    ids[rows] = ((routes % top_k) << SLOT_SHIFT) | (routes // top_k)
    weights = topk_weights.new_zeros(length)
    weights[rows] = topk_weights.flatten()[routes]
    return SortedRoutes(
        ids.int(),
        weights,
        _padded_block_map(block_experts, length, block_size),
        ids.new_tensor([len(block_experts) * block_size, routed_tokens], dtype=torch.int32),
    )


def _grouped(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Live routes in order of expert, and how many each expert has."""
    flat = topk_ids.flatten().long()
    live = ((flat >= 0) & (flat < num_experts)).nonzero().flatten()
    experts = flat[live]
    return live[experts.argsort(stable=True)], experts.bincount(minlength=num_experts)


def _in_padded_blocks(topk_ids: Tensor, num_experts: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Live routes, the sorted row of each, and the expert of each block."""
    routes, counts = _grouped(topk_ids, num_experts)
    blocks = (counts + block_size - 1) // block_size
    padding = blocks * block_size - counts
    padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts)
    rows = torch.arange(len(routes), device=routes.device) + padding_before
    return routes, rows, torch.repeat_interleave(blocks)


def _padded_block_map(block_experts: Tensor, length: int, block_size: int) -> Tensor:
    spare = -(-length // block_size) - len(block_experts)
    return torch.cat((block_experts, block_experts.new_full((spare,), -1))).int()


def _local_ids(topk_ids: Tensor, expert_mask: Tensor) -> Tensor:
    kept = expert_mask != 0
    local = torch.where(kept, kept.cumsum(0) - 1, -1)
    known = (topk_ids >= 0) & (topk_ids < len(local))
    return torch.where(known, local[topk_ids.long().clamp(0, len(local) - 1)], -1)
