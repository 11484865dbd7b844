"""PyTorch's grouped matrix product, for baselines."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.operands.routes import Routes
from moeverify_references import align_routes

# torch._grouped_mm wants each group to begin on a 16-byte boundary.
_GROUP_ALIGNMENT = 8


@dataclass(frozen=True)
class Groups:
    """Flat route ids in order of expert, which of them are padding, and where each expert's end."""

    routes: Tensor
    padding: Tensor
    ends: Tensor

    @staticmethod
    def of(routes: Routes) -> "Groups":
        ids, experts, total = align_routes(routes.topk_ids, routes.num_experts, _GROUP_ALIGNMENT)
        ids = ids[: int(total)].long()
        padding = ids == routes.topk_ids.numel()
        blocks = experts[: int(total) // _GROUP_ALIGNMENT].bincount(minlength=routes.num_experts)
        return Groups(ids.masked_fill(padding, 0), padding, (blocks.cumsum(0) * _GROUP_ALIGNMENT).int())

    def gates(self, routes: Routes) -> Tensor:
        """As a bf16 column, with zeros for the padding."""
        return routes.topk_weights.flatten()[self.routes].masked_fill(self.padding, 0).bfloat16()[:, None]

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return torch._grouped_mm(left, right, offs=self.ends)
