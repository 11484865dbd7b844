"""A sound Triton kernel whose 8-bit operands go straight into the matrix instructions."""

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
