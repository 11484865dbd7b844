"""An adapter for ROCm/aiter's `moe_sorting`, which is imported at the first call and needs an AMD GPU."""

import torch
from torch import Tensor

from moeverify_kernels.aiter_modules import aiter_module

# It also zeroes a buffer [T, model_dim] for stage 2, which is not judged.
_MODEL_DIM = 256


def sort(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    block_size_m: int = 32,
    expert_mask: Tensor | None = None,
    *,
    num_local_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`aiter.fused_moe.moe_sorting`, less the buffer. Views are refused, since it is not documented to take strides."""
    moe_sorting = aiter_module("aiter.fused_moe").moe_sorting
    for name, tensor in (("topk_ids", topk_ids), ("topk_weights", topk_weights), ("expert_mask", expert_mask)):
        if tensor is not None and not tensor.is_contiguous():
            raise NotImplementedError(f"moe_sorting needs {name} to be contiguous")
    ids, weights, experts, counts, _ = moe_sorting(
        topk_ids, topk_weights, num_experts, _MODEL_DIM, torch.bfloat16, block_size_m, expert_mask, num_local_tokens
    )
    return ids, weights, experts, counts


sort.__dict__["moeverify"] = {"op": "sort", "pinned": {"num_local_tokens": [False, True]}}
