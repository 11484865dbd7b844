"""Adapters for vLLM's Triton expert products. Each file is imported alone, at the first call."""

import logging
import re
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.adapting import (
    GPTQ_FORMATS,
    GPTQ_LAYOUTS,
    TileConfig,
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

_MOE = "vllm.model_executor.layers.fused_moe"
_FP8_FORMATS = [("fp8.tensor", "fp8.tensor"), ("fp8.row", "fp8.row"), ("fp8.1x128", "fp8.128x128")]
_INT8_FORMATS = [("int8.row", "int8.row"), ("int8.1x128", "int8.128x128"), ("bf16", "int8.row")]


@declared("gemm", operand_formats=[("bf16", "bf16"), ("fp16", "fp16"), *_FP8_FORMATS, *_INT8_FORMATS])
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
    """`invoke_fused_moe_triton_kernel`."""
    if w_scale is not None and w_format.endswith(".tensor") and not w_scale.is_contiguous():
        raise NotImplementedError("it takes one scale for each expert as a contiguous vector")
    _vllm("fused_moe").invoke_fused_moe_triton_kernel(
        *(a, w, out, a_scale, w_scale, topk_weights.contiguous(), sorted_token_ids, expert_ids, num_tokens_post_padded),
        *(doweight, routes_per_row(top_k, input_per_route), tiles(block_size_m, tile_config), triton_dtype(out)),
        **format_flags(a_format, w_format),
        use_int8_w8a8=a_format.startswith("int8"),
        per_channel_quant=w_format.endswith(".row"),
        block_shape=block_shape(w_format),
        B_bias=bias,
    )


@declared("gemm", operand_formats=GPTQ_FORMATS, layouts=GPTQ_LAYOUTS)
def gptq_awq(
    a: Tensor,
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
    """`invoke_fused_moe_wna16_triton_kernel`, which chooses its own tile unless a table does."""
    config = {"GROUP_SIZE_M": 1, "SPLIT_K": 1, **(tile_config or {}), "BLOCK_SIZE_M": block_size_m}
    _vllm("fused_moe").invoke_fused_moe_wna16_triton_kernel(
        *(a, w, out, w_scale, w_zero, topk_weights.contiguous(), sorted_token_ids, expert_ids, num_tokens_post_padded),
        *(doweight, routes_per_row(top_k, input_per_route), config, triton_dtype(out)),
        *("int8" in w_format, "int4" in w_format, block_shape(w_format)),
    )


# Its tile is no deeper than a group, and it takes whole groups.
@declared(
    "gemm", operand_formats=[("fp16", "uint4.1x64")], layouts={"w": "int32_nibbles"}, pinned={"K": [64, 128, 320]}
)
def shuffled_int4(
    a: Tensor,
    w: Tensor,
    w_scale: Tensor,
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
) -> None:
    """`invoke_fused_moe_kernel_hybrid_triton`."""
    _vllm("fused_moe").invoke_fused_moe_kernel_hybrid_triton(
        *(a, w, out.flatten(0, 1), w_scale, topk_weights.contiguous() if doweight else None),
        *(sorted_token_ids, expert_ids, num_tokens_post_padded, routes_per_row(top_k, input_per_route)),
        *(tiles(block_size_m, None), triton_dtype(out), int(w_format.rpartition("x")[2])),
    )


@declared("gemm", operand_formats=[("bf16", "nvfp4")])
def nvfp4_emulation(
    a: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_global_scale: Tensor,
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
    """`invoke_fused_moe_nvfp4_emulation_kernel`."""
    _vllm("experts.nvfp4_emulation_moe").invoke_fused_moe_nvfp4_emulation_kernel(
        *(a, w, out, w_scale.view(torch.uint8), None, w_global_scale, topk_weights.contiguous()),
        *(sorted_token_ids, expert_ids, num_tokens_post_padded, doweight, routes_per_row(top_k, input_per_route)),
        *(tiles(block_size_m, tile_config), triton_dtype(out)),
    )


@declared("gemm", operand_formats=[("bf16", "bf16"), *_FP8_FORMATS])
def batched(
    a: Tensor,
    a_scale: Tensor | None,
    a_format: str,
    w: Tensor,
    w_scale: Tensor | None,
    w_format: str,
    out: Tensor,
    expert_num_tokens: Tensor,
    block_size_m: int,
    tile_config: TileConfig,
) -> None:
    """`invoke_moe_batched_triton_kernel`."""
    if a_scale is not None and a_format.endswith(".tensor"):
        a_scale = a_scale.view(1)
    _vllm("experts.fused_batched_moe").invoke_moe_batched_triton_kernel(
        *(a, w, out, expert_num_tokens, triton_dtype(out), a_scale, w_scale, None),
        **format_flags(a_format, w_format),
        config=tiles(block_size_m, tile_config),
        per_act_token_quant=a_format.endswith(".row"),
        block_shape=block_shape(w_format),
    )


@cache
def _vllm(name: str) -> Any:
    """A module of vLLM's `fused_moe`, with the defaults of its environment variables."""
    platform = SimpleNamespace(
        is_cuda=lambda: not is_on_amd(),
        is_rocm=is_on_amd,
        is_xpu=lambda: False,
        simple_compile_backend="eager",
        is_device_capability=lambda number: has_capability(*divmod(number, 10)),
        is_device_capability_family=lambda number: has_capability(number // 10),
    )
    answers = {
        "regex": re,
        "vllm.triton_utils.triton": triton,
        "vllm.triton_utils.tl": tl,
        "vllm.triton_utils.use_tensor_descriptor": lambda: False,
        "vllm.envs.VLLM_TRITON_USE_TD": None,
        "vllm.logger.init_logger": logging.getLogger,
        "vllm.platforms.current_platform": platform,
        "vllm.scalar_type.scalar_types.float4_e2m1f.max": lambda: 6.0,
    }
    helpers = ("vllm.triton_utils.allocation", "vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils")
    return import_alone(f"{_MOE}.{name}", (f"{_MOE}.fused_moe", f"{_MOE}.utils", *helpers), answers)


# Its layer leaves other ranks' routes out of the sorted ids, so it meets no block of expert -1.
mxfp8 = grouped_gemm_mxfp8(lambda: _vllm("experts.mxfp8_native_moe"), supports=lambda case: case.routing != "offrank")
