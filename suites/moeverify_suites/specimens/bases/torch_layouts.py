"""Both routing layouts in PyTorch, one expert at a time. They leave the tails unwritten."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids


@dataclass
class TorchLayout:
    groups: Callable[[Tensor, int], Groups] = groups_of_ids
    # One expert's flat route ids, from ascending order.
    order: Callable[[Tensor], Tensor] = lambda routes: routes
    # From an expert's routes and the block size, its rows.
    padded: Callable[[int, int], int] = lambda count, block: -(-count // block) * block
    writes_sentinels: bool = True

    def lay_out(
        self, groups: Groups, block: int, length: int, sentinel: int, like: Tensor, entries: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, list[tuple[int, Tensor]], int]:
        """(ids, the blocks' experts, each group's first row with its routes, the padded total)."""
        ids, experts = (like.new_empty(size, dtype=torch.int32) for size in (length, -(-length // block)))
        placed, start = [], 0
        for expert, ascending in groups:
            routes = self.order(ascending)
            end = start + self.padded(len(routes), block)
            if self.writes_sentinels:
                ids[start:end] = sentinel
            ids[start : start + len(routes)] = entries(routes)
            experts[start // block : end // block] = expert
            placed.append((start, routes))
            start = end
        return ids, experts, placed, start


@dataclass
class TorchAlign(TorchLayout):
    def __call__(self, topk_ids: Tensor, num_experts: int, block_size_m: int = 64) -> tuple[Tensor, ...]:
        groups, routes = self.groups(topk_ids, num_experts), topk_ids.numel()
        length = routes + num_experts * (block_size_m - 1)
        ids, experts, _, total = self.lay_out(groups, block_size_m, length, routes, topk_ids, lambda routes: routes)
        return ids, experts, ids.new_tensor([total])


@dataclass
class TorchSort(TorchLayout):
    # From a token and a slot.
    pack: Callable[[Tensor, Tensor], Tensor] = lambda token, slot: slot << 24 | token
    gates: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda weights, token, slot: weights[token, slot]
    # From the mask, each expert's id on this rank.
    local_ids: Callable[[Tensor], Tensor] = lambda mask: mask.cumsum(0) - mask
    zeroes_padding: bool = True

    def __call__(
        self,
        topk_ids: Tensor,
        topk_weights: Tensor,
        num_experts: int,
        block_size_m: int = 32,
        expert_mask: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        tokens, top_k = topk_ids.shape
        mask = topk_ids.new_ones(num_experts) if expert_mask is None else expert_mask
        kept, local = mask.tolist(), self.local_ids(mask).tolist()
        groups = [(local[expert], routes) for expert, routes in self.groups(topk_ids, num_experts) if kept[expert]]
        length, sentinel = tokens * top_k + num_experts * block_size_m - top_k, top_k << 24 | tokens
        ids, experts, placed, total = self.lay_out(
            groups, block_size_m, length, sentinel, topk_ids, lambda routes: self.pack(routes // top_k, routes % top_k)
        )
        weights = topk_weights.new_empty(length)
        if self.zeroes_padding:
            weights[:total] = 0
        for start, routes in placed:
            weights[start : start + len(routes)] = self.gates(topk_weights, routes // top_k, routes % top_k)
        return ids, weights, experts, ids.new_tensor([total, tokens])
