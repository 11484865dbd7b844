"""A gated weight gradient in Triton: small enough to read, and slow."""

import torch
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def _wgrad(grad, input, ids, gates, dw, routes, top_k, N, K, BLOCK: tl.constexpr):
    expert = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    k = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, routes, BLOCK):
        route = first + tl.arange(0, BLOCK)
        ours = tl.load(ids + route, route < routes, other=-1) == expert
        token = (route // top_k).to(tl.int64)[:, None]
        gate = tl.load(gates + route, ours, other=0)[:, None]
        g = tl.load(grad + token * N + n, ours[:, None] & (n < N), other=0).to(tl.float32)
        x = tl.load(input + token * K + k, ours[:, None] & (k < K), other=0).to(tl.float32)
        total += tl.dot(tl.trans(g * gate), x, input_precision="ieee")
    tl.store(dw + (expert * N + n[:, None]) * K + k, total, (n[:, None] < N) & (k < K))


def wgrad(grad, input, topk_ids, topk_weights, weight_shape):
    E, N, K = weight_shape
    dw = torch.empty(weight_shape, dtype=grad.dtype, device=grad.device)
    operands = [tensor.contiguous() for tensor in (grad, input, topk_ids, topk_weights)]
    grid = (E, triton.cdiv(N, BLOCK), triton.cdiv(K, BLOCK))
    _wgrad[grid](*operands, dw, topk_ids.numel(), topk_ids.shape[1], N, K, BLOCK)
    return dw
