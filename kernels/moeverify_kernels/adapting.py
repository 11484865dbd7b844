"""What the adapters share: declarations and refusals, and the tiles and formats of vLLM's family of launchers.

That family takes no strides for the gates, so its adapters make those contiguous. They copy nothing else.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
TileConfig = Mapping[str, int] | None

# Their launchers state their limits with these.
LIMITS = (AssertionError, ValueError)
SIXTEEN_BITS = [("bf16", "bf16"), ("fp16", "fp16")]
# Each is for 16-bit activations. The zero points of uint4 are packed along N.
GPTQ_FORMATS = [("bf16", "uint4.1x32"), ("fp16", "uint4.1x128.zp"), ("bf16", "uint8.1x64.zp")]
GPTQ_LAYOUTS = {"w_zero": "packed_rows"}


def declared(op: str, **stated: Any) -> Callable[[Function], Function]:
    """As `moeverify.kernel`, which this package may not import."""

    def declare(function: Function) -> Function:
        function.__dict__["moeverify"] = {"op": op, "refuses_with": LIMITS, **stated}
        return function

    return declare


def tiles(block_size_m: int, tile_config: TileConfig) -> dict[str, int]:
    """A tuned table's row takes the place of the adapter's own choice."""
    usual = {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 2, "num_stages": 2}
    return {**usual, **(tile_config or {}), "BLOCK_SIZE_M": block_size_m}


def triton_dtype(out: Tensor) -> Any:
    import triton.language as tl

    return getattr(tl, str(out.dtype).removeprefix("torch."))


def block_shape(w_format: str) -> list[int] | None:
    """They write a group along a row as [0, its length]."""
    rows, is_block, columns = w_format.removesuffix(".zp").rpartition(".")[2].partition("x")
    if "." not in w_format or not is_block:
        return None
    return [0 if rows == "1" else int(rows), int(columns)]


def format_flags(a_format: str, w_format: str) -> dict[str, bool]:
    return {
        "use_fp8_w8a8": a_format.startswith("fp8"),
        "use_int8_w8a16": "int8" in w_format and "." not in a_format,
        "use_int4_w4a16": "int4" in w_format,
    }


def routes_per_row(top_k: int, input_per_route: bool) -> int:
    """They divide a route's id by this to find its row of the activations, and call it top_k."""
    return 1 if input_per_route else top_k


def as_rows(by_slot: Tensor) -> Tensor:
    """[T, top_k, width] as a matrix, without a copy."""
    if 1 not in by_slot.shape[:2] and by_slot.stride(0) != by_slot.stride(1) * by_slot.shape[1]:
        raise NotImplementedError("it takes only routes that are evenly spaced")
    return by_slot.flatten(0, 1)


def require_unit_stride(launcher: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.stride(-1) != 1:
            raise NotImplementedError(f"{launcher} needs stride 1 on the last axis of {name}")


def is_on_amd() -> bool:
    return torch.version.hip is not None


def compute_units() -> int:
    """For a persistent grid. A CPU runs programs one by one, and with few of them each takes several tiles."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_initialized() else 8


def has_capability(major: int, minor: int = 0) -> bool:
    """Whether the GPU is NVIDIA's, and of this very compute capability."""
    return not is_on_amd() and torch.cuda.get_device_capability() == (major, minor)


def grouped_gemm_mxfp8(module: Callable[[], Any], **stated: Any) -> Callable[..., Tensor]:
    """The adapter for `_grouped_gemm_mxfp8`, which vLLM and SGLang each have. K must be a multiple of 128."""

    @declared("gemm", operand_formats=[("mxfp8", "mxfp8")], pinned={"K": [128, 256, 384]}, **stated)
    def adapter(
        a: Tensor,
        a_scale: Tensor,
        w: Tensor,
        w_scale: Tensor,
        topk_weights: Tensor,
        sorted_token_ids: Tensor,
        expert_ids: Tensor,
        num_tokens_post_padded: Tensor,
        top_k: int,
        block_size_m: int,
        doweight: bool,
        input_per_route: bool,
    ) -> Tensor:
        y: Tensor = module()._grouped_gemm_mxfp8(
            *(a, a_scale, w, w_scale, sorted_token_ids, expert_ids, num_tokens_post_padded),
            *(topk_weights.numel(), top_k, block_size_m, torch.bfloat16, routes_per_row(top_k, input_per_route)),
            mul_weight_by=topk_weights.contiguous() if doweight else None,
        )
        return y.view(*topk_weights.shape, w.shape[1])

    return adapter
