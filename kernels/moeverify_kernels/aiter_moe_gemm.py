"""Adapters for aiter's `moe_gemm_*` kernels, which gather their rows and return them sorted by expert.

aiter is imported at the first call. It takes weights and their scales as [E, K, N], so they are passed transposed.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moeverify_kernels.adapting import declared, require_unit_stride, routes_per_row
from moeverify_kernels.aiter_modules import aiter_alone

# From the scales of the activations and of the weights, a launcher's own arguments for them.
Scales = Callable[[Any, Tensor], dict[str, object]]


def _mx_scales(a_scale: Tensor | None, w_scale: Tensor) -> dict[str, object]:
    return {"x_scales": a_scale, "w_scales": w_scale.mT}


def _block_scales(a_scale: Tensor, w_scale: Tensor) -> dict[str, object]:
    return {"x_block_scales": a_scale, "w_block_scales": w_scale.mT, "per_row_x_scale": True}


def _row_scales(a_scale: Tensor, w_scale: Tensor) -> dict[str, object]:
    return {"x_scale": a_scale[:, 0], "w_scale": w_scale[..., 0]}


def _moe_gemm(name: str, formats: tuple[str, str], scales: Scales) -> Callable[..., Tensor]:
    @declared("gemm", operand_formats=[formats])
    def adapter(
        a: Tensor,
        a_scale: Tensor | None,
        w: Tensor,
        w_scale: Tensor,
        group_sizes: Tensor,
        group_starts: Tensor,
        block_starts: Tensor,
        block_map: Tensor,
        gather_index: Tensor,
        row_weights: Tensor,
        top_k: int,
        block_size_m: int,
        bias: Tensor | None,
        doweight: bool,
        input_per_route: bool,
    ) -> Tensor:
        require_unit_stride(f"moe_gemm_{name}", bias=bias)
        routing = aiter_alone("moe_routing.routing")
        blocks = routing.ExptData(group_sizes, group_starts, block_starts, block_map)
        slots = routes_per_row(top_k, input_per_route)
        y: Tensor = getattr(aiter_alone(f"moe_op_gemm_{name}"), f"moe_gemm_{name}")(
            *(a, w.mT),
            **scales(a_scale, w_scale),
            bias=bias,
            routing_data=routing.RoutingData(block_size_m, row_weights, group_sizes, len(w), slots, blocks),
            gather_indx=gather_index,
            gammas=row_weights if doweight else None,
        )
        return y

    return adapter


a16w4 = _moe_gemm("a16w4", ("bf16", "mxfp4"), _mx_scales)
a4w4 = _moe_gemm("a4w4", ("mxfp4", "mxfp4"), _mx_scales)
a8w4 = _moe_gemm("a8w4", ("mxfp8", "mxfp4"), _mx_scales)
a8w8 = _moe_gemm("a8w8", ("mxfp8", "mxfp8"), _mx_scales)
a8w8_blockscale = _moe_gemm("a8w8_blockscale", ("fp8.1x128", "fp8.128x128"), _block_scales)
int8_smoothquant = _moe_gemm("int8_smoothquant", ("int8.row", "int8.row"), _row_scales)
