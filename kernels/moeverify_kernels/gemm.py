"""The plain expert product, in bf16, fp16 or fp32."""

from torch import Tensor

from moeverify_kernels.arguments import common_dtype, require_shape
from moeverify_kernels.plans import Config, row_product_candidates
from moeverify_kernels.row_product import multiply_rows
from moeverify_kernels.target import current_target


def moe_gemm(
    a: Tensor,
    w: Tensor,
    topk_weights: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    block_size_m: int = 32,
    bias: Tensor | None = None,
    doweight: bool = False,
    input_per_route: bool = False,
    config: Config | None = None,
) -> Tensor:
    """y[t, s] = gate[t, s] * (a[t] @ w[e].T + bias[e]), as [T, top_k, N]. Dropped routes' rows are not written."""
    common_dtype(a=a, w=w)
    (tokens, top_k), (experts, n, k) = topk_weights.shape, w.shape
    require_shape("a", a, tokens * top_k if input_per_route else tokens, k)
    if bias is not None:
        require_shape("bias", bias, experts, n)
    sizes = {"T": tokens, "E": experts, "top_k": top_k, "N": n, "K": k, "block_size_m": block_size_m}
    config = config or current_target().tuned("moe_gemm", sizes)
    y, aligned = a.new_empty((tokens, top_k, n)), (sorted_token_ids, expert_ids, num_tokens_post_padded)
    gates = topk_weights if doweight else None
    multiply_rows("moe_gemm", y.flatten(0, 1), a, w.mT, aligned, block_size_m, top_k, config, gates, bias)
    return y


moe_gemm.__dict__["moeverify"] = {
    "op": "gemm",
    "deterministic": True,
    "accepts": ["large_ids", "duplicate_ids"],
    "candidates": row_product_candidates,
}
