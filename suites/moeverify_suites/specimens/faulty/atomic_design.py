"""A wgrad of aiter's design: each sort block adds its rounded product to dW, and row offsets have 32 bits."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

import moeverify
from moeverify_suites.specimens.bases.jit import jit_unspecialised


def wgrad_atomic_design(
    grad: Tensor,
    input: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    num_experts: int,
    top_k: int,
    weight_shape: tuple[int, int, int],
    block_size_m: int = 64,
) -> Tensor:
    _, n, k = weight_shape
    dw, blocks = grad.new_zeros((num_experts, n, k)), len(sorted_token_ids) // block_size_m
    if len(grad):
        _add_block[lambda meta: (blocks * triton.cdiv(n, meta["BLOCK_N"]) * triton.cdiv(k, meta["BLOCK_K"]),)](
            dw,
            grad,
            *grad.stride(),
            input,
            *input.stride(),
            sorted_token_ids,
            expert_ids,
            num_tokens_post_padded,
            len(grad) * top_k,
            top_k,
            n,
            k,
            BLOCK_M=block_size_m,
        )
    return dw


# The decorator marks the object that it is given, so this needs an object of its own.
wgrad_atomic_design_declared = moeverify.kernel(op="wgrad", accumulate="output")(partial(wgrad_atomic_design))


@triton.autotune(
    [triton.Config({"BLOCK_N": n, "BLOCK_K": k}) for n in (64, 128) for k in (64, 128)],
    key=["N", "K"],
    reset_to_zero=["dw"],
)
@jit_unspecialised
def _add_block(
    dw: tl.tensor,
    grad: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    input: tl.tensor,
    input_row_stride: tl.tensor,
    input_column_stride: tl.tensor,
    sorted_token_ids: tl.tensor,
    expert_ids: tl.tensor,
    padded_total: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_n, tiles_k = (N + BLOCK_N - 1) // BLOCK_N, (K + BLOCK_K - 1) // BLOCK_K
    block, tile = tl.program_id(0) // (tiles_n * tiles_k), tl.program_id(0) % (tiles_n * tiles_k)
    if block * BLOCK_M >= tl.load(padded_total):
        return
    expert = tl.load(expert_ids + block)
    if expert < 0:
        return
    route = tl.load(sorted_token_ids + block * BLOCK_M + tl.arange(0, BLOCK_M))
    token, real = route // top_k, route < routes
    n = (tile // tiles_k * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    k = (tile % tiles_k * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    left = tl.load(grad + token[None, :] * grad_row_stride + n * grad_column_stride, real[None, :] & (n < N), 0.0)
    right = tl.load(input + token[:, None] * input_row_stride + k * input_column_stride, real[:, None] & (k < K), 0.0)
    product = tl.dot(left, right).to(dw.dtype.element_ty)
    tl.atomic_add(dw + (expert.to(tl.int64) * N + n) * K + k, product, (n < N) & (k < K), sem="relaxed")
