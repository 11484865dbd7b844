"""Adapters for aiter's Triton routers, which return gates in the logits' dtype. aiter is imported at the first call."""

from functools import partial

import torch
from torch import Tensor

from moeverify_kernels.adapting import declared, require_unit_stride
from moeverify_kernels.aiter_modules import aiter_alone

_declared = partial(declared, "router", out_dtype="input")
# They take a bias only with these.
_ELEMENTWISE = ["sigmoid", "sqrtsoftplus"]


@_declared(pinned={"score_after_top_k": True})
def topk_softmax(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    require_unit_stride("topk", logits=logits)
    gates, ids, _ = aiter_alone("moe_routing.topk").topk(logits, top_k)
    return gates, ids


@_declared(pinned={"scoring": _ELEMENTWISE}, rounds_scores=True)
def topk(
    logits: Tensor, top_k: int, scoring: str, bias: Tensor | None, renormalize: bool, scaling_factor: float
) -> tuple[Tensor, Tensor]:
    require_unit_stride("topk", logits=logits, bias=bias)
    gates, ids, _ = aiter_alone("moe_routing.topk").topk(
        logits, top_k, False, score_mode=scoring, bias=bias, renorm=renormalize, routed_scaling_factor=scaling_factor
    )
    return gates, ids


@_declared(pinned={"num_groups": [4, 8]})
def grouped_topk(
    logits: Tensor,
    top_k: int,
    scoring: str,
    bias: Tensor | None,
    num_groups: int,
    topk_groups: int,
    renormalize: bool,
    scaling_factor: float,
) -> tuple[Tensor, Tensor]:
    require_unit_stride("grouped_topk", logits=logits, bias=bias)
    options = {"score_mode": scoring, "bias": bias, "renorm": renormalize, "routed_scaling_factor": scaling_factor}
    gates, ids, _ = aiter_alone("moe_routing.topk").grouped_topk(logits, top_k, num_groups, topk_groups, **options)
    return gates, ids


@_declared(rounds_scores=True, note="The adapter reads each route's expert and gate back from the sorted arrays.")
def routing(logits: Tensor, top_k: int, score_after_top_k: bool) -> tuple[Tensor, Tensor]:
    require_unit_stride("routing", logits=logits)
    data, _, rows = aiter_alone("moe_routing.routing").routing(logits, top_k, sm_first=not score_after_top_k)
    rows = rows.view(len(logits), top_k).long()
    return data.gate_scal[rows], torch.searchsorted(data.expt_hist.cumsum(0), rows, right=True)
