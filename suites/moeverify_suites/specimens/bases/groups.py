"""Each expert with its flat route ids, read from any form of routing."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

Groups = Iterable[tuple[int, Tensor]]


def groups_of_ids(topk_ids: Tensor, num_experts: int) -> Groups:
    return _grouped(topk_ids.flatten(), torch.arange(topk_ids.numel(), device=topk_ids.device), num_experts)


def groups_of_aligned(
    ids: Tensor, block_experts: Tensor, total: Tensor, block: int, routes: int, experts: int
) -> Groups:
    used = int(total)
    owners = block_experts[: used // block].repeat_interleave(block)
    return _grouped(owners.masked_fill(ids[:used] >= routes, -1), ids[:used].long(), experts)


def unpacked(
    sorted_ids: Tensor, sorted_weights: Tensor, block_experts: Tensor, counts: Tensor, block: int, top_k: int
) -> tuple[Tensor, Tensor]:
    """The (topk_ids, topk_weights) from which a packed layout was made."""
    used, tokens = counts.tolist()
    token, slot = (sorted_ids[:used] & 0xFFFFFF).long(), (sorted_ids[:used] >> 24).long()
    real = (token < tokens) & (slot < top_k)
    ids, weights = sorted_ids.new_full((tokens, top_k), -1), sorted_weights.new_zeros((tokens, top_k))
    ids[token[real], slot[real]] = block_experts[: used // block].repeat_interleave(block)[real]
    weights[token[real], slot[real]] = sorted_weights[:used][real]
    return ids, weights


def _grouped(owners: Tensor, routes: Tensor, num_experts: int) -> Iterator[tuple[int, Tensor]]:
    owners, order = owners.sort(stable=True)
    experts, counts = owners.unique_consecutive(return_counts=True)
    if len(owners):
        for expert, group in zip(experts.tolist(), routes[order].split(counts.tolist()), strict=True):
            if 0 <= expert < num_experts:
                yield expert, group
