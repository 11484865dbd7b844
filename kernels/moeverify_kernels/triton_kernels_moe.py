"""An adapter for `matmul_ogs` of Triton's own package of kernels, which is imported at the first call."""

from importlib import import_module

import torch
from torch import Tensor

from moeverify_kernels.adapting import declared, require_unit_stride, routes_per_row


# Left to itself, it splits a small case's sum fifty ways to fill the GPU.
@declared(
    "gemm",
    operand_formats=[("bf16", "bf16"), ("bf16", "mxfp4"), ("mxfp8", "mxfp4")],
    configs=[{"split_k": 1}, {"split_k": 2}],
)
def matmul_ogs(
    a: Tensor,
    a_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor | None,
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
    config: dict[str, int],
) -> Tensor:
    """It gathers its rows, and returns them sorted by expert."""
    require_unit_stride("matmul_ogs", bias=bias)
    ogs, routing = import_module("triton_kernels.matmul_ogs"), import_module("triton_kernels.routing")
    blocks = routing.ExptData(group_sizes, group_starts, {block_size_m: block_starts}, {block_size_m: block_map})
    ogs.update_opt_flags_constraints({**config, "block_m": block_size_m})
    y: Tensor = ogs.matmul_ogs(
        *(a, w.mT, bias),
        routing.RoutingData(row_weights, group_sizes, len(w), routes_per_row(top_k, input_per_route), blocks),
        routing.GatherIndx(gather_index, None),
        precision_config=ogs.PrecisionConfig(
            act_scale=a_scale, weight_scale=None if w_scale is None else w_scale.mT, out_dtype=torch.bfloat16
        ),
        gammas=row_weights if doweight else None,
    )
    return y
