"""PyTorch kernels that go wrong in deciding which routes an expert has."""

import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor

import moeverify
from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids
from moeverify_suites.specimens.bases.torch_stage1 import TorchStage1
from moeverify_suites.specimens.bases.torch_stage2 import TorchStage2
from moeverify_suites.specimens.bases.torch_wgrad import TorchWgrad


def _stalling_on_an_empty_expert(topk_ids: Tensor, num_experts: int) -> Iterator[tuple[int, Tensor]]:
    groups, expert = dict(groups_of_ids(topk_ids, num_experts)), 0
    while expert < num_experts:
        if expert in groups:
            yield expert, groups[expert]
            expert += 1


def _reading_null_for_an_empty_batch(topk_ids: Tensor, num_experts: int) -> Groups:
    if not len(topk_ids):
        ctypes.string_at(0)  # What native code does when it reads the first id of a tensor with no storage.
    return groups_of_ids(topk_ids, num_experts)


def _up_to_the_last_busy_expert(topk_ids: Tensor, num_experts: int) -> Groups:
    groups = list(groups_of_ids(topk_ids, num_experts))
    return groups[: groups[-1][0] + 1]


def _numbered_without_empty_experts(topk_ids: Tensor, num_experts: int) -> Groups:
    return enumerate(routes for _, routes in groups_of_ids(topk_ids, num_experts))


def _at_most_1024_routes(topk_ids: Tensor, num_experts: int) -> Groups:
    return ((expert, routes[:1024]) for expert, routes in groups_of_ids(topk_ids, num_experts))


def _until_the_first_dropped_slot(topk_ids: Tensor, num_experts: int) -> Groups:
    return groups_of_ids(topk_ids.masked_fill((topk_ids < 0).cumsum(1) > 0, -1), num_experts)


def _remapped_in_place(topk_ids: Tensor, num_experts: int) -> Groups:
    return groups_of_ids(topk_ids.masked_fill_(topk_ids < 0, num_experts), num_experts)


def _one_route_per_token(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    total[tokens] += rows


wgrad_hangs_on_empty_expert = TorchWgrad(groups=_stalling_on_an_empty_expert)
wgrad_renumbers_busy_experts = TorchWgrad(groups=_numbered_without_empty_experts)
wgrad_caps_routes_per_expert = TorchWgrad(groups=_at_most_1024_routes)
wgrad_holds_ids_in_one_byte = TorchWgrad(
    groups=lambda ids, experts: groups_of_ids(torch.where(ids < 0, ids, ids & 0xFF), experts)
)

stage1_segfaults_on_empty_batch = TorchStage1(groups=_reading_null_for_an_empty_batch)
stage1_scans_512_experts = TorchStage1(groups=lambda ids, experts: groups_of_ids(ids, min(experts, 512)))
stage1_stops_at_first_dropped_slot = TorchStage1(groups=_until_the_first_dropped_slot)

stage2_raises_when_no_route_is_live = TorchStage2(groups=_up_to_the_last_busy_expert)
stage2_overwrites_dropped_ids = TorchStage2(groups=_remapped_in_place)
stage2_sends_dropped_routes_to_last_expert = TorchStage2(
    groups=lambda ids, experts: groups_of_ids(ids % experts, experts)
)
stage2_clamps_large_ids = moeverify.kernel(accepts=["large_ids"])(
    TorchStage2(groups=lambda ids, experts: groups_of_ids(ids.clamp(max=experts - 1), experts))
)
stage2_loses_duplicate_routes = moeverify.kernel(accepts=["duplicate_ids"])(TorchStage2(add=_one_route_per_token))
