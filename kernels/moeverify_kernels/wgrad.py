"""The gating-weighted weight gradient.

Gating inside the product's loop is slow, so a first pass gates the narrower operand and puts it in sorted order.
The wider one is gathered as it is used. One program owns each output tile, so there are no atomics and the result is
deterministic.
"""

from importlib import import_module

import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import common_dtype, has_aligned_rows, require_contiguous, require_shape
from moeverify_kernels.plans import Config, wgrad_candidates, wgrad_fitted_to_hopper, wgrad_plan
from moeverify_kernels.target import current_target, with_plan_in_name

_GATHER_ELEMENTS = 1 << 13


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
    topk_weights: Tensor | None = None,
    grad_per_route: bool = False,
    input_per_route: bool = False,
    config: Config | None = None,
) -> Tensor:
    """dW[e] = sum over the routes r of e of gate[r] * outer(grad[r], input[r]), in grad's dtype.

    An operand has one row per token or, with its `per_route` flag, one per route.
    """
    dtype = common_dtype(grad=grad, input=input)
    _, n, k = weight_shape
    tokens = len(grad) // top_k if grad_per_route else len(grad)
    require_shape("grad", grad, tokens * top_k if grad_per_route else tokens, n)
    require_shape("input", input, tokens * top_k if input_per_route else tokens, k)
    require_contiguous(sorted_token_ids=sorted_token_ids, expert_ids=expert_ids)
    if topk_weights is not None:
        require_shape("topk_weights", topk_weights, tokens, top_k)
    if weight_shape[0] != num_experts:
        raise ValueError(f"weight_shape {tuple(weight_shape)} does not begin with num_experts={num_experts}")
    target, gates_grad = current_target(), n < k
    narrow, wide = (grad, input) if gates_grad else (input, grad)
    on_hopper = target.is_hopper and _suits_the_copy_engine(wide, n, k)
    sizes = {"T": tokens, "E": num_experts, "top_k": top_k, "N": n, "K": k, "block_size_m": block_size_m}
    config = config or target.tuned("moe_wgrad", {**sizes, "dtype": dtype})
    plan = wgrad_plan(block_size_m, grad.element_size(), target.backend, on_hopper).under(config)
    if block_size_m % plan.block_k:
        raise NotImplementedError(f"a step of {plan.block_k} rows would span two sort blocks of {block_size_m}")
    blocks = len(sorted_token_ids) // block_size_m
    if not (tokens and blocks and n and k):
        return grad.new_zeros(weight_shape)

    routes_per_row = [1 if per_route else top_k for per_route in (grad_per_route, input_per_route)]
    width = narrow.shape[1]
    columns = 256 if width > 64 else 64
    rows = min(block_size_m, _GATHER_ELEMENTS // columns)
    gated = narrow.new_empty((blocks * block_size_m, width))
    wide_rows, spans = sorted_token_ids.new_empty(len(gated)), expert_ids.new_zeros((num_experts, 2))
    _wgrad_gather[(len(gated) // rows * triton.cdiv(width, columns),)](
        gated,
        wide_rows,
        spans,
        narrow,
        *narrow.stride(),
        topk_weights,
        *((0, 0) if topk_weights is None else topk_weights.stride()),
        sorted_token_ids,
        expert_ids,
        num_tokens_post_padded,
        block_size_m,
        tokens * top_k,
        top_k,
        *(routes_per_row if gates_grad else reversed(routes_per_row)),
        width,
        rows,
        columns,
    )
    dw = grad.new_empty(weight_shape)
    if on_hopper:
        multiply = import_module("moeverify_kernels.hopper_wgrad").multiply
        multiply(dw, gated, wide, wide_rows, spans, gates_grad, wgrad_fitted_to_hopper(plan), target.compute_units)
    else:
        _wgrad[(num_experts * triton.cdiv(n, plan.block_m) * triton.cdiv(k, plan.block_n),)](
            dw, gated, (wide, *wide.stride()), wide_rows, spans, n, k, gates_grad, **plan.launch_options()
        )
    return dw


moe_wgrad.__dict__["moeverify"] = {
    "op": "wgrad",
    "deterministic": True,
    "accepts": ["large_ids", "duplicate_ids"],
    "candidates": wgrad_candidates,
}


def _suits_the_copy_engine(wide: Tensor, n: int, k: int) -> bool:
    return wide.element_size() == 2 and has_aligned_rows(wide) and not (n % 16 or k % 16)


@triton.jit(
    do_not_specialize=[
        "token_stride",
        "slot_stride",
        "sort_block",
        "routes",
        "top_k",
        "routes_per_row",
        "routes_per_wide_row",
    ]
)
def _wgrad_gather(
    result: tl.tensor,
    wide_rows: tl.tensor,
    spans: tl.tensor,
    operand: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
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
    routes_per_wide_row: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It also sets spans[e] to the first sorted row of expert e, and the row after its last route."""
    tiles = (width + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) // tiles * ROWS
    if first >= tl.load(padded_total):
        return
    row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    route = tl.load(sorted_token_ids + row)
    real = route < routes
    if tl.program_id(0) % tiles == 0:
        tl.store(wide_rows + row, tl.where(real, route // routes_per_wide_row, -1))
        expert = tl.load(expert_ids + first // sort_block)
        before = tl.load(expert_ids + (first - 1) // sort_block, first > 0, -1)
        tl.store(spans + 2 * expert, first, (expert >= 0) & (expert != before))
        tl.atomic_max(spans + 2 * expert + 1, tl.max(tl.where(real, row + 1, 0)).to(tl.int32), expert >= 0, "relaxed")
    source = operand + (route // routes_per_row).to(tl.int64) * row_stride + column * column_stride
    values = tl.load(source, real & (column < width), 0.0)
    if gates is not None:
        token, slot = (route // top_k).to(tl.int64), (route % top_k).to(tl.int64)
        gate = tl.load(gates + token * token_stride + slot * slot_stride, real, 0.0)
        values = (values.to(tl.float32) * gate).to(result.dtype.element_ty)
    tl.store(result + row * width + column, values, column < width)


@triton.jit(repr=with_plan_in_name("moe_wgrad"))
def _wgrad(
    dw: tl.tensor,
    gated: tl.tensor,
    wide: tl.tuple,
    wide_rows: tl.tensor,
    spans: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    GATES_GRAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    tiles_n, tiles_k = (N + BLOCK_M - 1) // BLOCK_M, (K + BLOCK_N - 1) // BLOCK_N
    expert, tile = tl.program_id(0) // (tiles_n * tiles_k), tl.program_id(0) % (tiles_n * tiles_k)
    # Tiles that share columns of the wider operand run together, while those are in the cache.
    tile_n, tile_k = (tile % tiles_n, tile // tiles_n) if GATES_GRAD else (tile // tiles_k, tile % tiles_k)
    n, k = tile_n * BLOCK_M + tl.arange(0, BLOCK_M), tile_k * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(tl.load(spans + 2 * expert), tl.load(spans + 2 * expert + 1), BLOCK_K):
        row = first + tl.arange(0, BLOCK_K)
        source = tl.load(wide_rows + row)
        if GATES_GRAD:
            grad, input = _sorted_rows(gated, row, n, N), _gathered_rows(wide, source, k, K)
        else:
            grad, input = _gathered_rows(wide, source, n, N), _sorted_rows(gated, row, k, K)
        total = tl.dot(tl.trans(grad), input, total)
    destination = dw + (expert.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    tl.store(destination, total.to(dw.dtype.element_ty), (n[:, None] < N) & (k[None, :] < K))


@triton.jit
def _sorted_rows(operand: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(operand + row.to(tl.int64)[:, None] * width + column[None, :], column[None, :] < width, 0.0)


@triton.jit
def _gathered_rows(operand: tl.tuple, source: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    offsets = source.to(tl.int64)[:, None] * operand[1] + column.to(tl.int64)[None, :] * operand[2]
    return tl.load(operand[0] + offsets, (source >= 0)[:, None] & (column < width)[None, :], 0.0)
