"""Expert parallelism: topk_ids name experts of all ranks, and a mask tells which of them this rank holds."""

from typing import Any

import torch

from moeverify.cases.case import Case
from moeverify.errors import UsageError
from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes


def masked_routing(case: Case, routes: Routes) -> dict[str, Any]:
    """The same routing in global ids. Most dropped routes go to another rank, and the rest stay -1."""
    ids, draws = routes.topk_ids.long(), Draws(case.seed, routes.topk_ids.device)
    count = case.E + case.top_k
    # Expert 0 is another rank's, so that no global id is the local one.
    shuffled = draws.permutation("ranks", count - 1) + 1
    ours, theirs = shuffled[: case.E].sort().values, torch.cat((shuffled[case.E :], shuffled.new_zeros(1)))
    elsewhere = torch.where(draws.one_in("stays dropped", 4, *ids.shape), -1, theirs)
    beyond = (ids + case.top_k).clamp(max=torch.iinfo(torch.int32).max)
    global_ids = torch.where(routes.live, ours[ids.clamp(0, case.E - 1)], torch.where(ids < 0, elsewhere, beyond))
    mask = torch.zeros(count, dtype=torch.int32, device=draws.device).index_fill_(0, ours, 1)
    return {"topk_ids": global_ids.int(), "num_experts": count, "expert_mask": mask}


def with_local_ids(arguments: Arguments, experts: int) -> Arguments:
    """A caller's arguments with each global id replaced by the local one, or by -1."""
    if arguments.get("expert_mask") is None:
        return arguments
    held = arguments.tensor("expert_mask", (None,), torch.int32, torch.int64, torch.bool) != 0
    if int(held.sum()) != experts:
        raise UsageError(f"expert_mask holds {int(held.sum())} experts, but w has {experts}")
    local = {**arguments.values, "num_experts": experts}
    if arguments.get("topk_ids") is not None:
        ids = arguments.tensor("topk_ids", (None, None), torch.int32, torch.int64).long()
        table = torch.where(held, held.cumsum(0) - 1, -1)
        local["topk_ids"] = torch.where(
            ids < 0, ids, table[ids.clamp(0, len(held) - 1)].masked_fill(ids >= len(held), -1)
        )
    return Arguments(local)
