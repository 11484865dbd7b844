"""Rows times their experts' weights, in bf16, fp16 or fp32. It is all of `gemm`, and the first pass of dgrad.

A program takes some sorted rows through one tile of their expert's weights, finishes the fp32 result, and stores it in
the routes' own rows.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import has_aligned_rows, require_contiguous
from moeverify_kernels.plans import Config, row_product_plan
from moeverify_kernels.target import current_target


def multiply_rows(
    name: str,
    by_route: Tensor,
    operand: Tensor,
    weight: Tensor,
    aligned: Sequence[Tensor],
    block_size_m: int,
    top_k: int,
    config: Config | None,
    gates: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    """by_route[r] = gate[r] * (operand[r's row] @ weight[e(r)] + bias[e(r)]). Dropped routes' rows are left alone.

    `aligned` is the ids, the blocks' experts and the padded total. `name` begins the launch's name in a trace.
    """
    require_contiguous(sorted_token_ids=aligned[0], expert_ids=aligned[1])
    target, routes, (_, n, k) = current_target(), len(by_route), weight.shape
    is_aligned = has_aligned_rows(operand) and (has_aligned_rows(weight) or has_aligned_rows(weight.mT))
    plan = row_product_plan(
        block_size_m,
        operand.element_size(),
        target.backend,
        target.is_hopper,
        is_aligned,
        routes // max(1, len(weight)),
    )
    plan = plan.under(config)
    spans_two = plan.block_m == 2 * block_size_m
    if block_size_m % plan.block_m and not spans_two:
        raise NotImplementedError(f"a tile of {plan.block_m} rows would span several sort blocks of {block_size_m}")
    # Every block in use holds a route, which in a small batch is the lower limit.
    blocks, options = min(len(aligned[0]) // block_size_m, routes), plan.launch_options()
    if not (blocks and k):
        return
    _row_product[(triton.cdiv(blocks * block_size_m, plan.block_m) * triton.cdiv(k, plan.block_n),)](
        by_route,
        (operand, *operand.stride()),
        (weight, *weight.stride()),
        bias,
        (0, 0) if bias is None else bias.stride(),
        gates,
        *((0, 0) if gates is None else gates.stride()),
        *aligned,
        block_size_m,
        routes,
        top_k,
        routes // len(operand),
        n,
        k,
        spans_two,
        **options | {"NAME": f"{name}_{options['NAME']}"},
    )


@triton.jit(
    do_not_specialize=["token_stride", "slot_stride", "sort_block", "routes", "top_k", "routes_per_row"],
    repr=lambda specialization: specialization.constants["NAME"],
)
def _row_product(
    by_route: tl.tensor,
    operand: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    bias_strides: tl.tuple,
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
    SPANS_TWO: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    # Neighbouring programs share rows of the operand, and then an expert's weights, while those are in the cache.
    tiles = (K + BLOCK_N - 1) // BLOCK_N
    first_row = tl.program_id(0) // tiles * BLOCK_M
    end, k = tl.load(padded_total), (tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    if first_row >= end:
        return
    tensors = (by_route, operand, weight, bias, bias_strides, gates, token_stride, slot_stride, sorted_token_ids)
    sizes = (routes, top_k, routes_per_row, N, K)
    expert = tl.load(expert_ids + first_row // sort_block)
    if SPANS_TWO:
        following = tl.load(expert_ids + first_row // sort_block + 1, first_row + sort_block < end, -1)
        if following != expert:
            for half in range(2):
                own = expert if half == 0 else following
                if own >= 0:
                    _tile(tensors, sizes, own, first_row + half * sort_block, k, BLOCK_M // 2, BLOCK_K)
            return
    if expert >= 0:
        _tile(tensors, sizes, expert, first_row, k, BLOCK_M, BLOCK_K)


@triton.jit
def _tile(
    tensors: tl.tuple,
    sizes: tl.tuple,
    expert: tl.tensor,
    first_row: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    by_route, operand, weight, bias, bias_strides, gates, token_stride, slot_stride, sorted_token_ids = tensors
    routes, top_k, routes_per_row, N, K = sizes
    expert, route = expert.to(tl.int64), tl.load(sorted_token_ids + first_row + tl.arange(0, ROWS))[:, None]
    real, inside = route < routes, k < K
    n_across, n_down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    left = operand[0] + (route // routes_per_row).to(tl.int64) * operand[1] + n_across.to(tl.int64) * operand[2]
    right = weight[0] + expert * weight[1] + k.to(tl.int64) * weight[3] + n_down.to(tl.int64) * weight[2]
    step = tl.full((), BLOCK_K, tl.int64)
    left_step, right_step = step * operand[2], step * weight[2]
    total = tl.zeros((ROWS, k.shape[1]), tl.float32)
    for first in range(0, N, BLOCK_K):
        rest = N - first
        rows = tl.load(left, real & (n_across < rest), 0.0)
        total = tl.dot(rows, tl.load(right, inside & (n_down < rest), 0.0), total)
        left += left_step
        right += right_step
    if bias is not None:
        total += tl.load(bias + expert * bias_strides[0] + k.to(tl.int64) * bias_strides[1], inside, 0.0)
    if gates is not None:
        token, slot = (route // top_k).to(tl.int64), (route % top_k).to(tl.int64)
        total *= tl.load(gates + token * token_stride + slot * slot_stride, real, 0.0)
    tl.store(by_route + route.to(tl.int64) * K + k, total.to(by_route.dtype.element_ty), real & inside)
