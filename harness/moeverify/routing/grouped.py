"""The forms in which each expert's rows lie together: in one matrix, with or without padding, or in a slab each."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.cases.draws import Draws
from moeverify.outcome import Cause, Finding, Status
from moeverify.routing import PADDED_GROUPS
from moeverify.routing.routes import Routes
from moeverify.routing.sorted_rows import PADDING, Misrouting, SortedRows

# An entry of the block map has the block's number within its expert above so many bits of expert.
_EXPERT_BITS = 16
# So that even the fullest slab ends in poison.
_SPARE_SLAB_ROWS = 3


class GroupedRows(SortedRows):
    """There are as many rows as routes. Those of dropped routes come last, and belong to no group."""

    @classmethod
    def read(cls, arguments: Mapping[str, Any], case: Case, routes: Routes | None) -> Self | None:
        if routes is None:
            return None
        order, experts = _by_expert(case, routes)
        is_live = experts < case.E
        return cls(order.masked_fill(~is_live, PADDING), experts.masked_fill(~is_live, -1), int(is_live.sum()), 1)

    @classmethod
    def build(cls, case: Case, routes: Routes, parameters: Collection[str]) -> dict[str, Tensor]:
        rows, sizes = cls.read({}, case, routes), _group_sizes(routes)
        assert rows is not None
        starts = _starts(sizes)
        arrays = {"group_sizes": sizes, "group_ends": starts[1:], "group_starts": starts}
        arrays |= {
            "gather_index": rows.routes,
            "row_routes": rows.routes,
            "row_tokens": rows.routes // case.top_k,
            "row_experts": rows.block_experts,
            "scatter_index": rows.row_of_route(case.routes),
        }
        if "block_starts" in parameters or "block_map" in parameters:
            arrays |= _blocks(case, sizes)
        return {name: array.int() for name, array in arrays.items()} | {"row_weights": _gates(rows, routes)}

    def misroutings(self, case: Case) -> Iterator[Misrouting]:
        routes, experts = self.routes[: self.total], self.experts[: self.total]
        shifted = {"first row goes to the group before": experts.roll(1), "last row goes to the next": experts.roll(-1)}
        for (words, others), end in zip(shifted.items(), (slice(1), slice(-1, None)), strict=True):
            others[end] = experts[end]
            yield Misrouting(Cause.WRONG_EXPERT, f"each group's {words}", routes, others)


class PaddedGroups(SortedRows):
    """Each group fills whole blocks. There is room for the most that any routing of this many routes could need."""

    @classmethod
    def read(cls, arguments: Mapping[str, Any], case: Case, routes: Routes | None) -> Self | None:
        if routes is None:
            return None
        block, starts = case.block_size_m, _padded_starts(case, routes)
        firsts = torch.arange(case.sorted_blocks, device=starts.device) * block
        experts = (torch.searchsorted(starts, firsts, right=True) - 1).masked_fill(firsts >= starts[-1], -1)
        return cls(_placed(case, routes, starts, len(firsts) * block), experts, int(starts[-1]), block)

    @classmethod
    def build(cls, case: Case, routes: Routes, parameters: Collection[str]) -> dict[str, Tensor]:
        rows, starts = cls.read({}, case, routes), _padded_starts(case, routes).int()
        assert rows is not None
        gates = _gates(rows, routes)
        if PADDED_GROUPS.pads_with_zeros(parameters):
            gates = gates.masked_fill(rows.is_padding, 1)
        sizes = _group_sizes(routes).int()
        return {"padded_starts": starts, "padded_ends": starts[1:], "unpadded_sizes": sizes, "padded_weights": gates}


class Slabs(SortedRows):
    """Each expert has one block, which is its slab."""

    @classmethod
    def read(cls, arguments: Mapping[str, Any], case: Case, routes: Routes | None) -> Self | None:
        if routes is None:
            return None
        # These sequences put another routing in the same buffers.
        fullest = (
            case.routes
            if case.sequence in ("refill", "recycled", "stream", "graph")
            else int(_group_sizes(routes).max())
        )
        height, experts = fullest + _SPARE_SLAB_ROWS, torch.arange(case.E, device=routes.topk_ids.device)
        return cls(_placed(case, routes, experts * height, case.E * height), experts, case.E * height, height)

    @classmethod
    def build(cls, case: Case, routes: Routes, parameters: Collection[str]) -> dict[str, Tensor]:
        rows = cls.read({}, case, routes)
        assert rows is not None
        gates = _gates(rows, routes).view(rows.leading_axes)
        return {"expert_num_tokens": _group_sizes(routes).int(), "slab_weights": gates}

    @property
    def leading_axes(self) -> tuple[int, ...]:
        return len(self.block_experts), self.block


def _by_expert(case: Case, routes: Routes) -> tuple[Tensor, Tensor]:
    """(all flat route ids in order of expert, the expert of each). Dropped routes come last, with an expert of E."""
    experts = routes.topk_ids.long().masked_fill(~routes.live, case.E).flatten()
    order = torch.arange(len(experts), device=experts.device)
    if case.order == "shuffled":
        order = Draws(case.seed, experts.device).permutation("order", len(experts))
    order = order[experts[order].argsort(stable=True)]
    return order, experts[order]


def _placed(case: Case, routes: Routes, starts: Tensor, length: int) -> Tensor:
    """For each of so many rows its route, where each expert's begin at its start."""
    (order, experts), sizes = _by_expert(case, routes), _group_sizes(routes)
    experts = experts[: int(sizes.sum())]
    places = starts[experts] + torch.arange(len(experts), device=order.device) - _starts(sizes)[experts]
    return order.new_full((length,), PADDING).index_put_((places,), order[: len(experts)])


def _padded_starts(case: Case, routes: Routes) -> Tensor:
    return _starts(-(-_group_sizes(routes) // case.block_size_m) * case.block_size_m)


def _group_sizes(routes: Routes) -> Tensor:
    return routes.topk_ids[routes.live].long().bincount(minlength=routes.num_experts)


def _starts(sizes: Tensor) -> Tensor:
    return torch.cat((sizes.new_zeros(1), sizes.cumsum(0)))


def _gates(rows: SortedRows, routes: Routes) -> Tensor:
    """A row without a route has NaN."""
    gates = routes.topk_weights
    return torch.cat((gates.flatten(), gates.new_tensor([torch.nan])))[rows.routes]


def _blocks(case: Case, sizes: Tensor) -> dict[str, Tensor]:
    """The map has room for the most blocks that any routing of this many routes could need."""
    block = case.block_size_m
    if case.routes > block << (31 - _EXPERT_BITS) and int(sizes.max()) > block << (31 - _EXPERT_BITS):
        raise Finding(Status.UNSUPPORTED, f"the block map holds {1 << (31 - _EXPERT_BITS)} blocks of an expert at most")
    starts = _starts((sizes + block - 1) // block)
    length = case.routes if case.routes <= case.E else case.E - 1 - (case.E - 1 - case.routes) // block
    blocks = torch.arange(length, device=sizes.device)
    experts = torch.searchsorted(starts, blocks, right=True) - 1
    entries = (blocks - starts[experts]) << _EXPERT_BITS | experts
    return {"block_starts": starts, "block_map": entries.masked_fill(blocks >= starts[-1], -1)}
