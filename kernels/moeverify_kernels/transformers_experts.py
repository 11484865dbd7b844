"""Adapters for the forward functions of transformers' experts, whose file is imported alone at the first call."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import declared
from moeverify_kernels.alone import import_alone
from moeverify_kernels.torch_grouped_mm import torch_limits


def _experts(function: str, **stated: Any) -> Callable[..., Tensor]:
    @declared("backward", operand_formats=[("bf16", "bf16")], index_dtype="int64", **stated)
    def adapter(x: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor, topk_weights: Tensor, activation: str) -> Tensor:
        experts = SimpleNamespace(
            gate_up_proj=w1,
            down_proj=w2,
            num_experts=len(w1),
            _is_expert_parallel=True,
            has_gate=True,
            has_bias=False,
            is_transposed=False,
            has_post_expert_norm=False,
            act_fn=getattr(torch.nn.functional, activation),
        )
        experts._apply_gate = partial(_moe()._default_apply_gate, experts)
        with torch_limits():
            # It marks another rank's route by an id past the last expert.
            out: Tensor = getattr(_moe(), function)(
                experts, x, topk_ids.masked_fill(topk_ids < 0, len(w1)), topk_weights
            )
        return out

    return adapter


@cache
def _moe() -> Any:
    questions = ("is_torchdynamo_compiling", "is_torch_less_or_equal")
    answers = {f"transformers.utils.import_utils.{name}": lambda *_, **__: False for name in questions}
    answers["transformers.utils.import_utils.is_torch_available"] = lambda *_, **__: True
    return import_alone("transformers.integrations.moe", answers=answers)


_PINNED = {"activation": ["silu", "gelu"]}
grouped_mm = _experts("grouped_mm_experts_forward", pinned=_PINNED)
batched_mm = _experts("batched_mm_experts_forward", pinned=_PINNED)
