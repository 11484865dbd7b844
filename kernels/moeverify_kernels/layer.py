"""The whole A8W4 layer: sort, quantise, stage 1 and stage 2."""

from torch import Tensor

from moeverify_kernels.quantize import moe_quantize
from moeverify_kernels.sort import moe_sort
from moeverify_kernels.stage1 import moe_stage1
from moeverify_kernels.stage2 import moe_stage2


def moe_layer(
    x: Tensor,
    w1: Tensor,
    w1_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    block_size_m: int = 32,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    doweight_stage1: bool = False,
    inter_dim_pad: int = 0,
    fnuz: bool = False,
    intermediates: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """bf16 [T, D]. With `intermediates`, (that, a, a_scale, h, h_scale): what each stage was given."""
    if len(w1) != len(w2):
        raise ValueError(f"w1 has {len(w1)} experts, but w2 has {len(w2)}")
    routing = moe_sort(topk_ids, topk_weights, len(w1), block_size_m)
    a, a_scale = moe_quantize(x, fnuz=fnuz)
    h, h_scale = moe_stage1(
        a,
        a_scale,
        w1,
        w1_scale,
        *routing,
        top_k=topk_ids.shape[1],
        block_size_m=block_size_m,
        activation=activation,
        swiglu_limit=swiglu_limit,
        situ_beta=situ_beta,
        situ_linear_beta=situ_linear_beta,
        bias=bias1,
        doweight=doweight_stage1,
        inter_dim_pad=inter_dim_pad,
    )
    out = moe_stage2(
        h,
        h_scale,
        w2,
        w2_scale,
        topk_ids,
        *routing,
        block_size_m=block_size_m,
        bias=bias2,
        doweight=not doweight_stage1,
        inter_dim_pad=inter_dim_pad,
    )
    return (out, a, a_scale, h, h_scale) if intermediates else out


moe_layer.__dict__["moeverify"] = {"op": "moe", "deterministic": True, "accepts": ["large_ids"]}
