"""Adapters for the Triton kernels of ROCm/aiter, which is imported at the first call.

They only rearrange operands. All arithmetic is aiter's, and what it cannot express is refused.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeverify_kernels.adapting import require_unit_stride
from moeverify_kernels.aiter_dropped_routes import require_no_dropped_ids, supports_routing
from moeverify_kernels.aiter_modules import aiter_module
from moeverify_kernels.aiter_steps import Steps, in_steps

_MX_BLOCK = 32
_SWIGLU_ALPHA = 1.702
_SWIGLU_DEFAULT_LIMIT = 7.0
# An entry of the block map is an int32, with an expert's block number above this many bits of expert.
_EXPERT_BITS = 16
# In bytes: the scales of one row of the deepest tile.
_SCALE_ALIGNMENT = 32


def moe_wgrad(
    grad: Tensor,
    input: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    num_experts: int,
    top_k: int,
    weight_shape: tuple[int, int, int],
    block_size_m: int = 64,
) -> Tensor:
    """aiter's `moe_wgrad`, which applies no gates."""
    dw: Tensor = _aiter("moe_wgrad").moe_wgrad(
        grad,
        input,
        sorted_token_ids,
        expert_ids,
        num_tokens_post_padded,
        num_experts,
        top_k,
        weight_shape,
        block_size_m,
    )
    return dw


# Each sort block's product is rounded to the output dtype, and added to dW atomically.
moe_wgrad.__dict__["moeverify"] = {"op": "wgrad", "accumulate": "output"}


@in_steps(op="stage1", deterministic=True)
def stage1(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    block_size_m: int = 32,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    bias: Tensor | None = None,
    doweight: bool = False,
    inter_dim_pad: int = 0,
    requantize: bool = True,
) -> Steps[Tensor | tuple[Tensor, Tensor]]:
    """`moe_gemm_a8w4` with its gather, its fused activation and, with `requantize`, its fused MXFP8 output."""
    gemm = _aiter("moe_op_gemm_a8w4").moe_gemm_a8w4
    _require_e4m3fn(a)
    require_unit_stride("moe_gemm_a8w4", a=a)
    if _is_gluon():
        _require_dense_scales(a_scale)
    if doweight:
        raise NotImplementedError("moe_gemm_a8w4 applies gates after the activation, not before it")
    activation_options = _activation_options(activation, swiglu_limit)
    routing = _route(topk_ids, topk_weights, len(w), block_size_m)
    launch = partial(
        gemm,
        a,
        _alternate_gate_and_up(w).mT,
        a_scale,
        _alternate_gate_and_up(w_scale).mT,
        bias=None if bias is None else _alternate_gate_and_up(bias),
        routing_data=routing.data,
        gather_indx=routing.gather,
        apply_swiglu=True,
        unpadded_N=w.shape[1] - 2 * inter_dim_pad if inter_dim_pad else None,
        out_mx_quant=requantize,
        **activation_options,
    )
    rows = routing.scatter.view(topk_ids.shape)
    if requantize:
        return launch, lambda pair: (_take_rows(pair[0], rows), _take_rows(pair[1], rows))
    return launch, lambda out: _take_rows(out, rows)


@in_steps(op="stage2", deterministic=True, supports=supports_routing)
def stage2(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    block_size_m: int = 32,
    bias: Tensor | None = None,
    doweight: bool = True,
    inter_dim_pad: int = 0,
) -> Steps[Tensor]:
    """`moe_gemm_a8w4` on rows in sorted order, with its gates and its reduce."""
    gemm = _aiter("moe_op_gemm_a8w4").moe_gemm_a8w4
    _require_e4m3fn(a)
    require_unit_stride("moe_gemm_a8w4", w=w, bias=bias)
    if _is_gluon() and w_scale.stride(-1) != 1:
        raise NotImplementedError("on gfx1250, moe_gemm_a8w4 needs stride 1 on the last axis of w_scale")
    require_no_dropped_ids(topk_ids, len(w))
    routing = _route(topk_ids, topk_weights, len(w), block_size_m)
    top_k = topk_ids.shape[1]
    rows = routing.gather // top_k, routing.gather % top_k
    # aiter heeds `unpadded_K` only with blocks of 16, so the padding is cut off here.
    depth = a.shape[-1] - inter_dim_pad
    launch = partial(
        gemm,
        _take_rows(a[..., :depth], *rows),
        w[..., : depth // 2].mT,
        _take_rows(a_scale[..., : depth // _MX_BLOCK], *rows),
        w_scale[..., : depth // _MX_BLOCK].mT,
        bias=bias,
        routing_data=routing.data,
        scatter_indx=routing.scatter,
        gammas=routing.data.gate_scal if doweight else None,
    )
    return launch, lambda out: out


class _Routing(NamedTuple):
    data: Any
    # The flat route id of each sorted row, and the sorted row of each route.
    gather: Tensor
    scatter: Tensor


def _route(topk_ids: Tensor, topk_weights: Tensor, experts: int, block_m: int) -> _Routing:
    """aiter's unpadded routing. Dropped routes come last, and belong to no block."""
    tokens, top_k = topk_ids.shape
    if experts > 1 << _EXPERT_BITS or tokens > block_m << (31 - _EXPERT_BITS):
        raise NotImplementedError("the block map of moe_gemm_a8w4 holds 65,536 experts of 32,768 blocks at most")
    module = _aiter("moe_routing.routing")
    ids = topk_ids.flatten()
    sorted_ids, gather = ids.masked_fill(ids < 0, experts).sort(stable=True)
    first_rows = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device), out_int32=True)
    counts = first_rows.diff()
    first_blocks = torch.cat((counts.new_zeros(1), ((counts + block_m - 1) // block_m).cumsum(0))).int()
    data = module.RoutingData(block_m, topk_weights.flatten()[gather], counts, experts, top_k)
    block_map = _block_map(first_blocks, data.n_blocks(len(ids), block_m))
    data.expt_data = module.ExptData(counts, first_rows, first_blocks, block_map)
    return _Routing(data, gather.int(), gather.argsort().int())


def _block_map(first_blocks: Tensor, length: int) -> Tensor:
    blocks = torch.arange(length, device=first_blocks.device)
    experts = torch.searchsorted(first_blocks, blocks, right=True) - 1
    entries = ((blocks - first_blocks[experts]) << _EXPERT_BITS) | experts
    return entries.masked_fill(blocks >= first_blocks[-1], -1).int()


def _activation_options(activation: str, limit: float | None) -> dict[str, object]:
    if activation == "silu":
        return {"alpha": 1.0, "limit": limit or None, "swiglu_add_residual": False}
    if activation == "swiglu":
        limit = _SWIGLU_DEFAULT_LIMIT if limit is None else limit
        return {"alpha": _SWIGLU_ALPHA, "limit": limit, "swiglu_add_residual": True}
    raise NotImplementedError(f"moe_gemm_a8w4 has silu and swiglu, but no {activation}")


def _alternate_gate_and_up(tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, 1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


def _take_rows(tensor: Tensor, *indices: Tensor) -> Tensor:
    # Not every device can index FP8.
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return plain[indices].contiguous().view(tensor.dtype)


def _require_e4m3fn(a: Tensor) -> None:
    if a.dtype != torch.float8_e4m3fn:
        raise NotImplementedError(f"moe_gemm_a8w4 takes MXFP8 as float8_e4m3fn, not {a.dtype}")


def _require_dense_scales(a_scale: Tensor) -> None:
    """Gluon ignores the stride of its columns, and promises the compiler that its rows are aligned."""
    if a_scale.stride(-1) != 1 or not a_scale.is_contiguous() or a_scale.data_ptr() % _SCALE_ALIGNMENT:
        raise NotImplementedError("on gfx1250, moe_gemm_a8w4 needs a_scale to be contiguous and aligned")


def _is_gluon() -> bool:
    """Whether `moe_gemm_a8w4` launches its Gluon kernels, whose descriptors take no stride along the last axis."""
    return bool(aiter_module("aiter.ops.triton.utils._triton.arch_info").get_arch() == "gfx1250")


def _aiter(name: str) -> Any:
    """A module of aiter.ops.triton.moe."""
    return aiter_module(f"aiter.ops.triton.moe.{name}")
