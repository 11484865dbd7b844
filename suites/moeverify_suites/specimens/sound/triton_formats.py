"""Sound Triton kernels whose 8-bit operands go straight into the matrix instructions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import moeverify
from moeverify_suites.specimens.bases.jit import jit_unspecialised
from moeverify_suites.specimens.bases.torch_formats import block_of

_COLUMNS, _STEP = 64, 64


@jit_unspecialised
def _scaled_product(  # type: ignore[no-untyped-def]
    a, a_scale, w, w_scale, y, ids, experts, total, routes, top_k, n, k, scale_rows, scale_columns,
    a_row, a_column, w_expert, w_row, w_column, w_scales_expert, w_scales_row, a_scales_row,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, SUMS: tl.constexpr, BY_STEP: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) * BLOCK >= tl.load(total):
        return
    expert = tl.load(experts + tl.program_id(0)).to(tl.int64)
    if expert < 0:
        return
    route = tl.load(ids + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_output, row = route < routes, output < n, route // top_k
    a_scales = a_scale + row * a_scales_row
    w_scales = w_scale + expert * w_scales_expert + output // scale_rows * w_scales_row
    scaled, sums = tl.zeros((BLOCK, COLUMNS), tl.float32), tl.zeros((BLOCK, COLUMNS), SUMS)
    for first in range(0, k, STEP):
        column = first + tl.arange(0, STEP).to(tl.int64)
        left = tl.load(a + row[:, None] * a_row + column * a_column, is_row[:, None] & (column < k), 0.0)
        at = w + expert * w_expert + output * w_row + column[:, None] * w_column
        right = tl.load(at, is_output & (column < k)[:, None], 0.0)
        if BY_STEP:
            block = first // scale_columns
            scales = tl.load(a_scales + block, is_row, 0.0)[:, None] * tl.load(w_scales + block, is_output, 0.0)
            scaled += tl.dot(left, right, out_dtype=SUMS) * scales
        else:
            sums = tl.dot(left, right, sums, out_dtype=SUMS)
    if not BY_STEP:
        scaled = sums * tl.load(a_scales, is_row, 0.0)[:, None] * tl.load(w_scales, is_output, 0.0)
    tl.store(y + route[:, None] * n + output, scaled.to(tl.bfloat16), is_row[:, None] & is_output)


@moeverify.kernel(
    "gemm",
    operand_formats=[
        ("fp8.1x128", "fp8.128x128"),
        ("fp8.row", "fp8.row"),
        ("e5m2.tensor", "e5m2.row"),
        ("int8.row",) * 2,
    ],
    deterministic=True,
)
def gemm_scales_the_instructions_sums(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_format: str,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    block_size_m: int,
    top_k: int,
) -> Tensor:
    (_, n, k), (rows, columns) = w.shape, block_of(w_format)
    y = a.new_empty((len(a), top_k, n), dtype=torch.bfloat16)
    a_scale, w_scale = a_scale.contiguous(), w_scale.contiguous()
    _scaled_product[len(sorted_token_ids) // block_size_m, triton.cdiv(n, _COLUMNS)](
        *(a, a_scale, w, w_scale, y, sorted_token_ids, expert_ids, num_tokens_post_padded),
        *(len(a) * top_k, top_k, n, k, rows, min(columns, k), *a.stride(), *w.stride()),
        *(w_scale[0].numel(), w_scale.shape[2], a_scale.shape[1] if len(a_scale) > 1 else 0),
        *(block_size_m, _COLUMNS, _STEP, tl.int32 if a.dtype == torch.int8 else tl.float32, columns < k),
    )
    return y


@jit_unspecialised
def _scaled_wgrad(  # type: ignore[no-untyped-def]
    grad, grad_scale, x, x_scale, dw, starts, n, k, grad_row, grad_column, x_row, x_column, scale_rows,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, BY_STEP: tl.constexpr,
):  # fmt: skip
    expert, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(k, COLUMNS)
    output = tl.program_id(1).to(tl.int64) // tiles * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    column = tl.program_id(1).to(tl.int64) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((COLUMNS, COLUMNS), tl.float32)
    for first in range(tl.load(starts + expert), tl.load(starts + expert + 1), STEP):
        row = first + tl.arange(0, STEP).to(tl.int64)
        left = tl.load(grad + row[None, :] * grad_row + output * grad_column, output < n, 0.0)
        right = tl.load(x + row[:, None] * x_row + column * x_column, column < k, 0.0)
        if BY_STEP:
            block = (first // scale_rows).to(tl.int64)
            scales = tl.load(grad_scale + block * n + output, output < n, 0.0)
            total += tl.dot(left, right) * scales * tl.load(x_scale + block * k + column, column < k, 0.0)
        else:
            total = tl.dot(left, right, total)
    if not BY_STEP:
        total *= tl.load(grad_scale + output, output < n, 0.0) * tl.load(x_scale + column, column < k, 0.0)
    tl.store(dw + (expert * n + output) * k + column, total, (output < n) & (column < k))


@moeverify.kernel(
    "wgrad",
    operand_formats=[("e5m2.128x1", "fp8.128x1"), ("fp8.column", "fp8.column")],
    pinned={"block_size_m": 128},
    out_dtype="fp32",
    deterministic=True,
    supports=lambda case: case.N * case.K < 1 << 27,
)
def wgrad_scales_the_instructions_sums(
    grad: Tensor, grad_scale: Tensor, input: Tensor, input_scale: Tensor, a_format: str, padded_starts: Tensor
) -> Tensor:
    experts, n, k, (rows, _) = len(padded_starts) - 1, grad.shape[1], input.shape[1], block_of(a_format)
    dw = grad.new_empty((experts, n, k), dtype=torch.float32)
    _scaled_wgrad[experts, triton.cdiv(n, _COLUMNS) * triton.cdiv(k, _COLUMNS)](
        *(grad, grad_scale.contiguous(), input, input_scale.contiguous(), dw, padded_starts),
        *(n, k, *grad.stride(), *input.stride(), min(rows, 128), _COLUMNS, 128, rows == 128),
    )
    return dw
