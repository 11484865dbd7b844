"""The two forms that pad each expert's routes to whole blocks, and tell a kernel which route each sorted row is."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.cases.draws import Draws
from moeverify.outcome import Cause
from moeverify.routing import ALIGNED, PACKED
from moeverify.routing.routes import INT32_MAX, Routes
from moeverify.routing.sorted_rows import MALFORMED, PADDING, Misrouting, SortedRows
from moeverify_references import align_routes, sort_routes
from moeverify_references.routing import SLOT_SHIFT

_WILD_IDS = (-(1 << 31), -2, 1 << 28, 0x00ABCDEF)
_WILD_EXPERTS = (-(1 << 31), -1, 1 << 28, INT32_MAX)
_OFF_RANK_EXPERTS = 3
_ROW_TILES = (16, 32, 64, 128)


class BlockedRows(SortedRows):
    # The names of the arguments that hold the ids, the blocks' experts and the padded total.
    names: ClassVar[tuple[str, str, str]]

    @staticmethod
    @abstractmethod
    def flat_ids(ids: Tensor, case: Case) -> Tensor:
        """The route for which each id stands, or PADDING."""

    @classmethod
    def read(cls, arguments: Mapping[str, Any], case: Case, routes: Routes | None) -> Self | None:
        ids, experts, told = (arguments.get(name) for name in cls.names)
        if ids is None or experts is None:
            return None
        block = arguments.get("block_size_m", case.block_size_m)
        total = len(ids) // block * block if told is None else int(torch.as_tensor(told).flatten()[0])
        return cls(cls.flat_ids(ids.long(), case).masked_fill(ids < 0, MALFORMED), experts.long(), total, block)

    def misroutings(self, case: Case) -> Iterator[Misrouting]:
        routes, experts = self.routes[: self.total], self.experts[: self.total]
        if (padding := routes == PADDING).any():
            for token, stand_in in (("first", 0), ("last", case.routes - 1)):
                words = f"padding rows are summed as the {token} token"
                filled = routes.masked_fill(padding, stand_in).clamp(min=0)
                yield Misrouting(Cause.PADDING_SUMMED, words, filled, experts)
                yield Misrouting(Cause.PADDING_SUMMED, f"{words}, with a gate of 1", filled, experts, padding)
        for words, rows, experts in self._overruns():
            routes = self.routes[rows.clamp(max=len(self.routes) - 1)]
            real = (routes >= 0) & (rows < len(self.routes))
            yield Misrouting(Cause.OTHER_BLOCKS_SUMMED, words, routes[real], experts[real])

    def _overruns(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Ways to walk too far: in words, the sorted rows that are read, and the expert that each is summed into."""
        everything = torch.arange(len(self.experts), device=self.routes.device)
        for words, end in (("the block at", self.total + self.block), ("every block from", len(everything))):
            yield f"{words} the padded total is summed too", everything[:end], self.experts[:end]
        owners = self.block_experts[: self.total // self.block]
        spans = {
            "sort block": (owners, torch.ones_like(owners)),
            "expert": owners.unique_consecutive(return_counts=True),
        }
        for span, (experts, blocks) in spans.items():
            first = (blocks.cumsum(0) - blocks) * self.block
            for tile in (tile for tile in _ROW_TILES if tile > self.block):
                lengths = (blocks * self.block + tile - 1) // tile * tile
                shifts = (first - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
                rows = shifts + torch.arange(len(shifts), device=shifts.device)
                words = f"whole tiles of {tile} sorted rows are summed, past the end of each {span}"
                yield words, rows, experts.repeat_interleave(lengths)


class AlignedRows(BlockedRows):
    """As moe_align_block_size makes them."""

    names = ("sorted_token_ids", "expert_ids", "num_tokens_post_padded")

    @staticmethod
    def flat_ids(ids: Tensor, case: Case) -> Tensor:
        return torch.where(ids >= case.routes, PADDING, ids)

    @classmethod
    def build(cls, case: Case, routes: Routes, parameters: Collection[str]) -> dict[str, Tensor]:
        """A kernel that is not told the padded total gets sentinels beyond it."""
        draws, block = Draws(case.seed, routes.topk_ids.device), case.block_size_m
        if case.routing == "offrank":
            global_ids, local_ids = _with_off_rank_experts(routes, draws)
            ids, experts, total = align_routes(global_ids, len(local_ids), block)
            experts = torch.where(experts < 0, -1, local_ids[experts]).int()
        else:
            ids, experts, total = align_routes(routes.topk_ids, case.E, block)
        used, padding = int(total), ids == case.routes
        if case.order == "shuffled":
            ids[:used] = ids[_shuffled_within_experts(experts[: used // block], padding[:used], block, draws)]
        ids = _with_sentinel(case, ids, padding)
        if case.tail != "clean":
            experts[used // block :] = _junk_experts(case, draws, len(experts) - used // block)
            if "num_tokens_post_padded" in parameters:
                ids[used:] = _junk_ids(case, draws, draws.integers("tail", 0, max(0, case.routes - 1), len(ids) - used))
        return dict(zip(ALIGNED.arguments, (ids, experts, total), strict=True))


class PackedRows(BlockedRows):
    """As moe_sorting makes them."""

    names = ("sorted_ids", "sorted_expert_ids", "num_valid_ids")

    @staticmethod
    def flat_ids(ids: Tensor, case: Case) -> Tensor:
        token, slot = ids & ((1 << SLOT_SHIFT) - 1), ids >> SLOT_SHIFT
        return torch.where((token < case.T) & (slot < case.top_k), token * case.top_k + slot, PADDING)

    @classmethod
    def build(cls, case: Case, routes: Routes, parameters: Collection[str]) -> dict[str, Tensor]:
        """Padding below the total keeps its weight of 0, on which kernels may rely."""
        draws, block = Draws(case.seed, routes.topk_ids.device), case.block_size_m
        ids, weights, experts, counts = sort_routes(routes.topk_ids, routes.topk_weights, case.E, block)
        used, spare = int(counts[0]), len(ids) - int(counts[0])
        ids = _with_sentinel(case, ids, ids == (case.top_k << SLOT_SHIFT | case.T))
        if case.tail != "clean":
            tokens = draws.integers("tail", 0, max(0, case.T - 1), spare).int()
            slots = draws.integers("tail slots", 0, case.top_k - 1, spare).int()
            ids[used:] = _junk_ids(case, draws, slots << SLOT_SHIFT | tokens)
            weights[used:] = 3.0 if case.tail == "routes" else torch.nan
            experts[used // block :] = _junk_experts(case, draws, len(experts) - used // block)
        return dict(zip(PACKED.arguments, (ids, weights, experts, counts), strict=True))


def _with_off_rank_experts(routes: Routes, draws: Draws) -> tuple[Tensor, Tensor]:
    """Send dropped routes to experts of other ranks, before, among and after ours. Also map the ids back."""
    ours = torch.arange(routes.num_experts, device=draws.device)
    middle = routes.num_experts // 2
    global_of_ours = ours + 1 + (ours >= middle)
    local_ids = ours.new_full((routes.num_experts + _OFF_RANK_EXPERTS,), -1)
    local_ids[global_of_ours] = ours
    elsewhere = draws.choice("off rank", [0, middle + 1, len(local_ids) - 1], *routes.topk_ids.shape)
    here = global_of_ours[routes.topk_ids.clamp(0, routes.num_experts - 1)]
    return torch.where(routes.live, here, elsewhere), local_ids


def _shuffled_within_experts(experts: Tensor, padding: Tensor, block: int, draws: Draws) -> Tensor:
    """A permutation of the sorted rows that leaves each group's padding at its end."""
    groups = experts.unique_consecutive(return_inverse=True)[1].repeat_interleave(block)
    rows = (~padding).nonzero().flatten()
    shuffled = rows[draws.permutation("order", len(rows))]
    permutation = torch.arange(len(padding), device=draws.device)
    permutation[rows] = shuffled[groups[shuffled].argsort(stable=True)]
    return permutation


def _with_sentinel(case: Case, ids: Tensor, padding: Tensor) -> Tensor:
    if case.sentinel == "above":
        return torch.where(padding, ids + 1, ids)
    return torch.where(padding, INT32_MAX, ids) if case.sentinel == "max" else ids


def _junk_ids(case: Case, draws: Draws, plausible: Tensor) -> Tensor:
    return plausible if case.tail == "routes" else draws.choice("wild ids", _WILD_IDS, len(plausible))


def _junk_experts(case: Case, draws: Draws, count: int) -> Tensor:
    if case.tail == "routes":
        return draws.integers("tail experts", 0, case.E - 1, count)
    return draws.choice("wild experts", _WILD_EXPERTS, count)
