"""Adapters for those of aiter's Triton kernels that take aligned ids. aiter is imported at the first call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import (
    GPTQ_FORMATS,
    GPTQ_LAYOUTS,
    TileConfig,
    block_shape,
    declared,
    format_flags,
    routes_per_row,
    tiles,
    triton_dtype,
)
from moeverify_kernels.aiter_modules import aiter_alone

# With a scale for the whole tensor, the launchers quantise the activations themselves.
_FORMATS = [("bf16", "bf16"), ("fp8.1x128", "fp8.128x128"), ("fp16", "int8.row")]
_UNIT_SCALES = "The adapter gives ones for the two fp32 scales that multiply its sum, so those are untested."


def _fused_moe(op: str, module: str, function: str, is_persistent: bool, **stated: Any) -> Callable[..., None]:
    @declared(op, operand_formats=[*_FORMATS, *GPTQ_FORMATS], layouts=GPTQ_LAYOUTS, **stated)
    def adapter(
        a: Tensor,
        a_scale: Tensor | None,
        a_format: str,
        w: Tensor,
        w_scale: Tensor | None,
        w_zero: Tensor | None,
        w_format: str,
        out: Tensor,
        topk_weights: Tensor,
        sorted_token_ids: Tensor,
        expert_ids: Tensor,
        num_tokens_post_padded: Tensor,
        top_k: int,
        block_size_m: int,
        doweight: bool,
        tile_config: TileConfig,
        input_per_route: bool = False,
    ) -> None:
        aiter_alone(module).moe_set_use_persistent_kernel(is_persistent)
        # It takes topk_ids too, but only to count them.
        getattr(aiter_alone(module), function)(
            *(a, w, out if op == "gemm" else out.flatten(0, 1), a_scale, w_scale, w_zero),
            *(topk_weights.contiguous(), topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded),
            *(doweight, routes_per_row(top_k, input_per_route), triton_dtype(out)),
            **format_flags(a_format, w_format),
            block_shape=block_shape(w_format),
            config=tiles(block_size_m, tile_config),
        )

    return adapter


fused_moe = _fused_moe("gemm", "moe_op", "fused_moe", is_persistent=False)
fused_moe_persistent = _fused_moe("gemm", "moe_op", "fused_moe", is_persistent=True)
fused_moe_silu = _fused_moe(
    "stage1", "moe_op_silu_fused", "fused_moe_silu", False, pinned={"requantize": False}, rounds_before_activation=True
)


@declared("stage1", operand_formats=_FORMATS, pinned={"activation": "gelu_tanh", "glu": False, "requantize": False})
def fused_moe_gelu(
    a: Tensor,
    a_scale: Tensor | None,
    a_format: str,
    w: Tensor,
    w_scale: Tensor | None,
    w_format: str,
    out: Tensor,
    topk_weights: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    top_k: int,
    block_size_m: int,
) -> None:
    """It applies its activation only if it applies no gates."""
    flags = format_flags(a_format, w_format)
    aiter_alone("moe_op_gelu").fused_moe_gelu(
        *(a, w, out, a_scale, w_scale, topk_weights.contiguous(), topk_weights),
        *(sorted_token_ids, expert_ids, num_tokens_post_padded, False, top_k, triton_dtype(out)),
        *(flags["use_fp8_w8a8"], flags["use_int8_w8a16"], block_shape(w_format), tiles(block_size_m, None)),
    )


def _fused_moe_mxfp4(op: str, module: str, function: str, **stated: Any) -> Callable[..., None]:
    @declared(op, operand_formats=[("mxfp4", "mxfp4"), ("bf16", "mxfp4")], note=_UNIT_SCALES, **stated)
    def adapter(
        a: Tensor,
        a_scale: Tensor | None,
        w: Tensor,
        w_scale: Tensor,
        out: Tensor,
        topk_weights: Tensor,
        sorted_token_ids: Tensor,
        expert_ids: Tensor,
        num_tokens_post_padded: Tensor,
        top_k: int,
        block_size_m: int,
        doweight: bool,
        input_per_route: bool = False,
    ) -> None:
        ones = torch.ones(len(w), device=w.device)
        getattr(aiter_alone(module), function)(
            *(a, w, out if op == "gemm" else out.flatten(0, 1), ones, ones, a_scale, w_scale),
            *(topk_weights.contiguous(), topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded),
            *(doweight, routes_per_row(top_k, input_per_route), False, False),
            *(tiles(block_size_m, None), triton_dtype(out)),
        )

    return adapter


fused_moe_mxfp4 = _fused_moe_mxfp4("gemm", "moe_op_mxfp4", "fused_moe_mxfp4")
fused_moe_mxfp4_silu = _fused_moe_mxfp4(
    "stage1", "moe_op_mxfp4_silu_fused", "fused_moe_mxfp4_silu", rounds_before_activation=True
)


# It rounds the product of each tile of I before it adds them.
@declared("moe", operand_formats=[("bf16", "bf16")], extra_roundings=1, note="The adapter sums each token's routes.")
def e2e_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    top_k: int,
    block_size_m: int,
) -> Tensor:
    config = {"BLOCK_SIZE_N": 128, "BLOCK_SIZE_K1": 64, "BLOCK_SIZE_K2": 64, "GROUP_SIZE_M": 2}
    by_route: Tensor = aiter_alone("moe_op_e2e").e2e_moe(
        *(x, w1, w2, None, x.new_zeros((len(x), top_k, x.shape[1])), None, None, None, topk_weights.contiguous()),
        *(sorted_token_ids, topk_weights, expert_ids, num_tokens_post_padded, True, top_k, False, False),
        config={**config, "BLOCK_SIZE_M": block_size_m},
    )
    return by_route.sum(1)
