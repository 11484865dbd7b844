"""The gating-weighted data gradient.

A program takes some sorted rows through one tile of their expert's weights, gates the fp32 result, and stores it in the
routes' own rows. A second pass sums each token's rows, so there are no atomics and the result is deterministic.
"""

import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import common_dtype, has_aligned_rows, require_contiguous, require_shape
from moeverify_kernels.plans import Config, dgrad_candidates, dgrad_plan
from moeverify_kernels.reduce import summed_routes
from moeverify_kernels.target import current_target, with_plan_in_name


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
    require_contiguous(sorted_token_ids=sorted_token_ids, expert_ids=expert_ids)
    if topk_weights is not None:
        require_shape("topk_weights", topk_weights, tokens, top_k)
    target = current_target()
    sizes = {"T": tokens, "E": experts, "top_k": top_k, "N": n, "K": k, "block_size_m": block_size_m}
    config = config or target.tuned("moe_dgrad", {**sizes, "dtype": dtype})
    is_aligned = has_aligned_rows(grad) and has_aligned_rows(weight)
    plan = dgrad_plan(block_size_m, grad.element_size(), target.backend, target.is_hopper, is_aligned).under(config)
    if block_size_m % plan.block_m:
        raise NotImplementedError(f"a tile of {plan.block_m} rows would span two sort blocks of {block_size_m}")
    # Every block in use holds a route, which in a small batch is the lower limit.
    blocks = min(len(sorted_token_ids) // block_size_m, routes)
    if not (blocks and n and k):
        return grad.new_zeros((routes if input_per_route else tokens, k))

    needs_sum = top_k > 1 and not input_per_route
    # The sum reads no row of a dropped route.
    by_route = grad.new_empty((routes, k)) if needs_sum else grad.new_zeros((routes, k))
    _dgrad[(blocks * block_size_m // plan.block_m * triton.cdiv(k, plan.block_n),)](
        by_route,
        (grad, *grad.stride()),
        (weight, *weight.stride()),
        topk_weights,
        *((0, 0) if topk_weights is None else topk_weights.stride()),
        sorted_token_ids,
        expert_ids,
        num_tokens_post_padded,
        block_size_m,
        routes,
        top_k,
        1 if grad_per_route else top_k,
        n,
        k,
        **plan.launch_options(),
    )
    if not needs_sum:
        return by_route
    by_slot = by_route.view(tokens, top_k, k)
    return summed_routes(grad.new_empty((tokens, k)), by_slot, topk_ids, experts, slots=triton.next_power_of_2(top_k))


moe_dgrad.__dict__["moeverify"] = {
    "op": "dgrad",
    "deterministic": True,
    "accepts": ["large_ids", "duplicate_ids"],
    "candidates": dgrad_candidates,
}


@triton.jit(
    do_not_specialize=["token_stride", "slot_stride", "sort_block", "routes", "top_k", "routes_per_row"],
    repr=with_plan_in_name("moe_dgrad"),
)
def _dgrad(
    by_route: tl.tensor,
    grad: tl.tuple,
    weight: tl.tuple,
    gates: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    sorted_token_ids: tl.tensor,
    expert_ids: tl.tensor,
    padded_total: tl.tensor,
    sort_block: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,
    routes_per_row: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    # Neighbouring programs share rows of grad, and then an expert's weights, while those are in the cache.
    tiles = (K + BLOCK_N - 1) // BLOCK_N
    first_row = tl.program_id(0) // tiles * BLOCK_M
    if first_row >= tl.load(padded_total):
        return
    expert = tl.load(expert_ids + first_row // sort_block).to(tl.int64)
    if expert < 0:
        return
    route = tl.load(sorted_token_ids + first_row + tl.arange(0, BLOCK_M))[:, None]
    k = (tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    real, inside = route < routes, k < K
    n_across, n_down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    left = grad[0] + (route // routes_per_row).to(tl.int64) * grad[1] + n_across.to(tl.int64) * grad[2]
    right = weight[0] + expert * weight[1] + k.to(tl.int64) * weight[3] + n_down.to(tl.int64) * weight[2]
    step = tl.full((), BLOCK_K, tl.int64)
    left_step, right_step = step * grad[2], step * weight[2]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, N, BLOCK_K):
        rest = N - first
        rows = tl.load(left, real & (n_across < rest), 0.0)
        total = tl.dot(rows, tl.load(right, inside & (n_down < rest), 0.0), total)
        left += left_step
        right += right_step
    if gates is not None:
        token, slot = (route // top_k).to(tl.int64), (route % top_k).to(tl.int64)
        total *= tl.load(gates + token * token_stride + slot * slot_stride, real, 0.0)
    tl.store(by_route + route.to(tl.int64) * K + k, total.to(by_route.dtype.element_ty), real & inside)
