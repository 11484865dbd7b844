"""Adapters for SGLang's Triton expert products. Each file is imported alone, at the first call."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import (
    GPTQ_FORMATS,
    GPTQ_LAYOUTS,
    TileConfig,
    as_rows,
    block_shape,
    declared,
    format_flags,
    grouped_gemm_mxfp8,
    has_capability,
    is_on_amd,
    routes_per_row,
    tiles,
    triton_dtype,
)
from moeverify_kernels.alone import import_alone

# In its other formats the launcher quantises the activations itself.
_FORMATS = [("bf16", "bf16"), ("fp8.1x128", "fp8.128x128")]


@declared("gemm", operand_formats=[*_FORMATS, ("fp16", "int8.row")])
def fused_moe(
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
    bias: Tensor | None,
    doweight: bool,
    input_per_route: bool,
    tile_config: TileConfig,
) -> None:
    """`invoke_fused_moe_kernel`."""
    config = tiles(block_size_m, tile_config)
    _invoke(
        (a, w, bias, out, a_scale, w_scale, None),
        (topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded),
        (a_format, w_format),
        mul_routed_weight=doweight,
        top_k=routes_per_row(top_k, input_per_route),
        b_use_tma=bool(config.pop("USE_TMA", False)),
        config=config,
    )


@declared("gemm", operand_formats=GPTQ_FORMATS, layouts=GPTQ_LAYOUTS)
def gptq_awq(
    a: Tensor,
    a_format: str,
    w: Tensor,
    w_scale: Tensor,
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
    input_per_route: bool,
    tile_config: TileConfig,
) -> None:
    """For unsigned weights it launches another kernel, which has no bias."""
    config = tiles(block_size_m, tile_config)
    config.pop("USE_TMA", None)
    _invoke(
        (a, w, None, out, None, w_scale, w_zero),
        (topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded),
        (a_format, w_format),
        mul_routed_weight=doweight,
        top_k=routes_per_row(top_k, input_per_route),
        config=config,
    )


@declared(
    "stage1",
    operand_formats=_FORMATS[:1],
    pinned={"activation": ["silu", "swiglu"]},
    gate_and_up="alternating",
    rounds_before_activation=True,
)
def fused_swiglu(
    a: Tensor,
    w: Tensor,
    out: Tensor,
    topk_weights: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    top_k: int,
    block_size_m: int,
    activation: str,
) -> None:
    """With `fuse_swiglu`. Its silu is written in PTX, so that needs an NVIDIA GPU."""
    _invoke(
        (a, w, None, out, None, None, None),
        (topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded),
        _FORMATS[0],
        mul_routed_weight=False,
        top_k=top_k,
        config=tiles(block_size_m, None),
        fuse_swiglu=True,
        **({"swiglu_alpha": 1.702, "swiglu_limit": 7.0} if activation == "swiglu" else {}),
    )


@declared("stage2", operand_formats=_FORMATS, out_holds="zeros", pinned={"out_mode": "atomic"})
def fused_sum(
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
    bias: Tensor | None,
    doweight: bool,
) -> None:
    """With `fuse_sum_all_reduce`, which adds each route to its token's row atomically."""
    _invoke(
        (as_rows(a), w, bias, out, None if a_scale is None else as_rows(a_scale), w_scale, None),
        (topk_weights, sorted_token_ids, expert_ids, num_tokens_post_padded),
        (a_format, w_format),
        mul_routed_weight=doweight,
        top_k=1,
        config=tiles(block_size_m, None),
        fuse_sum_all_reduce=True,
        router_topk=top_k,
    )


def _invoke(operands: tuple[Any, ...], routing: tuple[Tensor, ...], formats: tuple[str, str], **options: Any) -> None:
    a, out, (gates, *aligned) = operands[0], operands[3], routing
    if a.dtype == torch.float8_e4m3fnuz:
        raise NotImplementedError("SGLang's launcher would quantise FNUZ activations again")
    # It takes topk_ids too, but only to count them.
    _sglang("fused_moe_triton_kernels").invoke_fused_moe_kernel(
        *(*operands, gates.contiguous(), gates, *aligned),
        **format_flags(*formats),
        **options,
        compute_type=triton_dtype(out),
        use_int8_w8a8=False,
        per_channel_quant=formats[1].endswith(".row"),
        block_shape=block_shape(formats[1]),
    )


@cache
def _sglang(name: str) -> Any:
    """A module of SGLang's `kernels.ops.moe`, with the defaults of its environment variables."""
    answers = {
        "sglang.srt.utils.is_hip": is_on_amd,
        "sglang.srt.utils.is_cuda": lambda: not is_on_amd(),
        "sglang.srt.utils.is_sm90_supported": lambda: has_capability(9),
        "sglang.kernels.jit.utils.is_arch_support_pdl": lambda: has_capability(9) or has_capability(10),
        "sglang.srt.batch_invariant_ops.is_batch_invariant_mode_enabled": lambda: False,
        "sglang.srt.environ.envs.SGLANG_USE_AITER.get": lambda: False,
        "sglang.srt.layers.moe.utils.get_moe_padding_size": lambda uses_aiter: 0,
    }
    helpers = ("sglang.kernels.numerics", "sglang.kernels.ops.quantization.fp8_utils")
    return import_alone(f"sglang.kernels.ops.moe.{name}", helpers, answers)


mxfp8 = grouped_gemm_mxfp8(lambda: _sglang("mxfp8_moe_amd_gfx95"))
