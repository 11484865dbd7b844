"""PyTorch kernels that remember something from an earlier call."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids
from moeverify_suites.specimens.bases.torch_stage1 import TorchStage1
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2
from moeverify_suites.specimens.bases.torch_wgrad import TorchWgrad


@dataclass
class _GroupsByAddress:
    # Holding the tensor keeps its address from being reused, so only a refill can show the fault.
    _ids: Tensor | None = None
    _groups: Groups = ()

    def __call__(self, topk_ids: Tensor, num_experts: int) -> Groups:
        if self._ids is None or self._ids.data_ptr() != topk_ids.data_ptr():
            self._ids, self._groups = topk_ids, list(groups_of_ids(topk_ids, num_experts))
        return self._groups


@dataclass
class _WeightsByAddress:
    _copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __call__(self, tensor: Tensor, expert: int) -> Tensor:
        return self._copies.setdefault((tensor.data_ptr(), expert), (tensor, tensor[expert].clone()))[1]


@dataclass
class _GroupsOfLastEagerCall:
    """Reading the routing on the host cannot be captured, so a capture makes do with the previous answer."""

    _groups: Groups = ()

    def __call__(self, topk_ids: Tensor, num_experts: int) -> Groups:
        if not (topk_ids.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._groups = list(groups_of_ids(topk_ids, num_experts))
        return self._groups


@dataclass
class _GroupsWithFirstCapacity:
    """The table of routes is sized for the first batch of each top_k."""

    _tokens: dict[int, int] = field(default_factory=dict)

    def __call__(self, topk_ids: Tensor, num_experts: int) -> Groups:
        return groups_of_ids(topk_ids[: self._tokens.setdefault(topk_ids.shape[1], len(topk_ids))], num_experts)


@dataclass
class _OutputPerShape:
    _outputs: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def __call__(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._outputs.setdefault(shape, like.new_empty(shape, dtype=torch.bfloat16))


wgrad_caches_routing_by_address = TorchWgrad(groups=_GroupsByAddress())
wgrad_bakes_routing_into_graph = TorchWgrad(groups=_GroupsOfLastEagerCall())
wgrad_sizes_route_table_on_first_call = TorchWgrad(groups=_GroupsWithFirstCapacity())
stage1_caches_weights_by_address = TorchStage1(of_expert=_WeightsByAddress())
stage2_returns_one_buffer_every_time = TorchStage2(allocate=_OutputPerShape())
