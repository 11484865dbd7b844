"""Either sorted routing layout, read back into one form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moeverify_references.routing import SLOT_SHIFT

PADDING, MALFORMED = -1, -2


@dataclass(frozen=True)
class SortedRows:
    # The names of the arguments that hold the ids, the blocks' experts and the padded total.
    names: tuple[str, str, str]
    # For each sorted row, those beyond the total too: its flat route id, PADDING or MALFORMED.
    routes: Tensor
    block_experts: Tensor
    total: int
    block: int

    @staticmethod
    def of(arguments: Mapping[str, Any], tokens: int, top_k: int, block: int) -> "SortedRows | None":
        if "sorted_token_ids" in arguments and "expert_ids" in arguments:
            names = ("sorted_token_ids", "expert_ids", "num_tokens_post_padded")
            ids = arguments[names[0]].long()
            routes = torch.where(ids >= tokens * top_k, PADDING, ids)
        elif "sorted_ids" in arguments and "sorted_expert_ids" in arguments:
            names = ("sorted_ids", "sorted_expert_ids", "num_valid_ids")
            ids = arguments[names[0]].long()
            token, slot = ids & ((1 << SLOT_SHIFT) - 1), ids >> SLOT_SHIFT
            routes = torch.where((token < tokens) & (slot < top_k), token * top_k + slot, PADDING)
        else:
            return None
        told = arguments.get(names[2])
        total = len(ids) // block * block if told is None else int(torch.as_tensor(told).flatten()[0])
        return SortedRows(names, routes.masked_fill(ids < 0, MALFORMED), arguments[names[1]].long(), total, block)

    @property
    def experts(self) -> Tensor:
        """The expert of each row that has a block."""
        return self.block_experts.repeat_interleave(self.block)[: len(self.routes)]

    def row_of_route(self, count: int) -> Tensor:
        """-1 for a route that is in no block below the total."""
        rows = (self.routes[: self.total] >= 0).nonzero().flatten()
        return rows.new_full((count,), -1).index_put_((self.routes[rows],), rows)
