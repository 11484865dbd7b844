"""Adapters for the Opus A8W4 kernels of ROCm/aiter, which is imported at the first call and needs a gfx950.

The harness brings the operands in the layouts that are declared here, and a plan names the kernel to launch.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.aiter_dropped_routes import require_no_dropped_ids, supports_routing
from moeverify_kernels.aiter_modules import aiter_module
from moeverify_kernels.aiter_steps import Steps, in_steps
from moeverify_kernels.opus_plans import stage1_plan, stage2_plan

_STAGE1, _STAGE2 = "aiter.ops.opus.moe_stage1_a8w4", "aiter.ops.opus.moe_stage2_a8w4"
# The values of aiter's ActivationType.
_ACTIVATIONS = {"silu": 0, "swiglu": 2, "situv2": 3}
_INTERLEAVED = ["gate_up_tiles", "shuffled"]
_SLOT_SHIFT = 24


@in_steps(op="stage1", layouts={"w": _INTERLEAVED, "w_scale": _INTERLEAVED, "a_scale": "tiled"})
def stage1(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    sorted_ids: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    top_k: int,
    plan: str | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
    bias: Tensor | None = None,
    inter_dim_pad: int = 0,
) -> Steps[tuple[Tensor, Tensor]]:
    """`opus_moe_stage1_a8w4_fwd`, with its scales put back in the order of the routes."""
    module, opus = _opus(_STAGE1), stage1_plan(_required(plan))
    launch = partial(
        module.opus_moe_stage1_a8w4_fwd,
        *_typed(a, w, a_scale, w_scale),
        sorted_ids,
        sorted_expert_ids,
        num_valid_ids,
        topk=top_k,
        inter_dim_pad=inter_dim_pad,
        block_m=opus.block_m,
        kernelName=opus.name,
        activation=_ACTIVATIONS[activation],
        bias=bias,
        swiglu_limit=swiglu_limit,
        situ_beta=situ_beta,
        situ_linear_beta=situ_linear_beta,
    )

    def finish(launched: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        out, tiled = launched
        rows = _sorted_row_of_routes(sorted_ids, num_valid_ids, len(a), top_k)
        return out, _untiled(tiled, rows, out.shape[-1] // 32)

    return launch, finish


def _supports_stage2(case: Any) -> bool:
    """Atomic plans have no reduce, so they take dropped routes."""
    return not case.reduce or case.out_mode == "atomic" or supports_routing(case)


@in_steps(op="stage2", layouts={"w": "shuffled", "w_scale": "shuffled", "a_scale": "tiled"}, supports=_supports_stage2)
def stage2(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    topk_ids: Tensor,
    sorted_ids: Tensor,
    sorted_weights: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    plan: str | None = None,
    doweight: bool = True,
    inter_dim_pad: int = 0,
    sorted_rows: bool = False,
    reduce: bool = True,
) -> Steps[Tensor]:
    """`opus_moe_stage2_a8w4_fwd` or, without `reduce`, the part of it that fills the buffer of routes."""
    module, opus = _opus(_STAGE2), stage2_plan(_required(plan))
    if reduce and opus.reduce_width:
        require_no_dropped_ids(topk_ids, len(w))
    gates = sorted_weights if doweight else None
    operands = (*_typed(a, w, a_scale, w_scale), sorted_ids, gates, sorted_expert_ids, num_valid_ids)
    sizes = {"inter_dim_pad": inter_dim_pad, "token_num": len(topk_ids), "topk": topk_ids.shape[1]}
    if reduce:
        function, options = module.opus_moe_stage2_a8w4_fwd, {"launch": module.stage2_launch_config(opus.kernel_id)}
    else:
        function = module.opus_moe_stage2_a8w4_decode_fwd
        options = {"block_m": opus.sort_block_m, "kernel_id": opus.kernel_id, "return_per_slot": True}
    return partial(function, *operands, **options, **sizes), lambda out: out


def reduce(route_out: Tensor, top_k: int, out_mode: str = "bf16", plan: str | None = None) -> Tensor:
    """`opus_moe_stage2_reduce_token_slot_route_output_fwd`, which tells the mode from the dtype."""
    width = None if plan is None else stage2_plan(plan).reduce_width
    launch = _opus(_STAGE2).opus_moe_stage2_reduce_token_slot_route_output_fwd
    out: Tensor = launch(route_out, topk=top_k, block_n=width)
    return out


reduce.__dict__["moeverify"] = {"op": "reduce"}


def _opus(module: str) -> Any:
    """On another architecture the kernels' bodies are compiled out, so a launch would write nothing."""
    if (arch := aiter_module("aiter.jit.utils.chip_info").get_gfx_runtime()) != "gfx950":
        raise NotImplementedError(f"the Opus kernels exist only for gfx950, not for {arch}")
    return aiter_module(module)


def _required(plan: str | None) -> str:
    if plan is None:
        raise NotImplementedError("an Opus kernel is launched only by name, so the case needs a plan")
    return plan


def _typed(a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor) -> tuple[Tensor, ...]:
    if a.dtype != torch.float8_e4m3fn:
        raise NotImplementedError(f"the Opus kernels take float8_e4m3fn, not {a.dtype}")
    return a, w.view(torch.float4_e2m1fn_x2), a_scale.view(torch.float8_e8m0fnu), w_scale.view(torch.float8_e8m0fnu)


def _sorted_row_of_routes(sorted_ids: Tensor, num_valid_ids: Tensor, tokens: int, top_k: int) -> Tensor:
    """[T, top_k], with 0 for a dropped route. It does not wait for the device."""
    rows, ids = torch.arange(len(sorted_ids), device=sorted_ids.device), sorted_ids.long()
    token, slot = ids & (1 << _SLOT_SHIFT) - 1, ids >> _SLOT_SHIFT
    real = (rows < num_valid_ids[0]) & (token < tokens) & (slot < top_k)
    routes = torch.where(real, token * top_k + slot, tokens * top_k)
    return rows.new_zeros(tokens * top_k + 1).scatter_(0, routes, rows)[:-1].view(tokens, top_k)


def _untiled(tiled: Tensor, rows: Tensor, columns: int) -> Tensor:
    r, c = rows[..., None], torch.arange(columns, device=rows.device)
    offsets = r // 32 * 32 * tiled.shape[1] + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2
    scales: Tensor = tiled.view(torch.uint8).flatten()[offsets]
    return scales
