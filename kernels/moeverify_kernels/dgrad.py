"""The gating-weighted data gradient.

A first pass stores each gated route in a row of its own. A second sums each token's rows, so there are no atomics and
the result is deterministic.
"""

from torch import Tensor

from moeverify_kernels.arguments import common_dtype, require_shape
from moeverify_kernels.plans import Config, row_product_candidates
from moeverify_kernels.reduce import summed_routes
from moeverify_kernels.row_product import multiply_rows
from moeverify_kernels.target import current_target


def moe_dgrad(
    grad: Tensor,
    weight: Tensor,
    topk_ids: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    block_size_m: int = 64,
    topk_weights: Tensor | None = None,
    grad_per_route: bool = False,
    input_per_route: bool = False,
    config: Config | None = None,
) -> Tensor:
    """dX[t] = sum over the routes r of t of gate[r] * grad[r] @ weight[e(r)], as [T, K] in grad's dtype.

    With `grad_per_route`, grad has one row per route. With `input_per_route` dX has, and those of dropped routes are 0.
    """
    dtype = common_dtype(grad=grad, weight=weight)
    (tokens, top_k), (experts, n, k) = topk_ids.shape, weight.shape
    routes = tokens * top_k
    require_shape("grad", grad, routes if grad_per_route else tokens, n)
    if topk_weights is not None:
        require_shape("topk_weights", topk_weights, tokens, top_k)
    sizes = {"T": tokens, "E": experts, "top_k": top_k, "N": n, "K": k, "block_size_m": block_size_m}
    config = config or current_target().tuned("moe_dgrad", {**sizes, "dtype": dtype})
    needs_sum = top_k > 1 and not input_per_route
    # The sum reads no row of a dropped route.
    by_route = grad.new_empty((routes, k)) if needs_sum else grad.new_zeros((routes, k))
    aligned = sorted_token_ids, expert_ids, num_tokens_post_padded
    multiply_rows("moe_dgrad", by_route, grad, weight, aligned, block_size_m, top_k, config, topk_weights)
    if not needs_sum:
        return by_route
    by_slot = by_route.view(tokens, top_k, k)
    return summed_routes(grad.new_empty((tokens, k)), by_slot, topk_ids, experts)


moe_dgrad.__dict__["moeverify"] = {
    "op": "dgrad",
    "deterministic": True,
    "accepts": ["large_ids", "duplicate_ids"],
    "candidates": row_product_candidates,
}
