"""The sorted routing arrays, as hostile as their contracts allow."""

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.operands.draws import Draws
from moeverify.operands.routes import INT32_MAX, Routes
from moeverify_references import align_routes, sort_routes
from moeverify_references.routing import SLOT_SHIFT

_WILD_IDS = (-(1 << 31), -2, 1 << 28, 0x00ABCDEF)
_WILD_EXPERTS = (-(1 << 31), -1, 1 << 28, INT32_MAX)
_OFF_RANK_EXPERTS = 3


def aligned_arrays(case: Case, routes: Routes, knows_total: bool) -> dict[str, Tensor]:
    """The moe_align_block_size layout. A kernel that is not told the padded total gets sentinels beyond it."""
    draws = Draws(case.seed, routes.topk_ids.device)
    block = case.block_size_m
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
        if knows_total:
            ids[used:] = _junk_ids(case, draws, draws.integers("tail", 0, max(0, case.routes - 1), len(ids) - used))
    return {"sorted_token_ids": ids, "expert_ids": experts, "num_tokens_post_padded": total}


def packed_arrays(case: Case, routes: Routes) -> dict[str, Tensor]:
    """The moe_sorting layout. Padding below the total keeps its weight of 0, on which kernels may rely."""
    draws = Draws(case.seed, routes.topk_ids.device)
    block = case.block_size_m
    ids, weights, experts, counts = sort_routes(routes.topk_ids, routes.topk_weights, case.E, block)
    used, spare = int(counts[0]), len(ids) - int(counts[0])
    ids = _with_sentinel(case, ids, ids == (case.top_k << SLOT_SHIFT | case.T))
    if case.tail != "clean":
        tokens = draws.integers("tail", 0, max(0, case.T - 1), spare).int()
        slots = draws.integers("tail slots", 0, case.top_k - 1, spare).int()
        ids[used:] = _junk_ids(case, draws, slots << SLOT_SHIFT | tokens)
        weights[used:] = 3.0 if case.tail == "routes" else torch.nan
        experts[used // block :] = _junk_experts(case, draws, len(experts) - used // block)
    return {
        "sorted_ids": ids,
        "sorted_weights": weights,
        "sorted_expert_ids": experts,
        "num_valid_ids": counts,
    }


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
