"""The plain expert product, and operands under fp32 scales."""

import torch
from torch import Tensor

from moeverify_references.routing import routes_by_expert


def gemm(
    a: Tensor,
    w: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None = None,
    bias: Tensor | None = None,
    input_per_route: bool = False,
) -> Tensor:
    """y[t, s] = gate[t, s] * (a[t] @ w[e].T + bias[e]), as float64 [T, top_k, N]. A dropped route gives zeros.

    The operands are plain values, so dequantise them first. Without `topk_weights` there are no gates.
    """
    tokens, top_k = topk_ids.shape
    y = a.new_zeros((tokens * top_k, w.shape[1]), dtype=torch.float64)
    for expert, routes in routes_by_expert(topk_ids, len(w)):
        rows = a[routes if input_per_route else routes // top_k].double() @ w[expert].double().T
        if bias is not None:
            rows = rows + bias[expert]
        y[routes] = rows if topk_weights is None else rows * topk_weights.flatten()[routes, None]
    return y.reshape(tokens, top_k, w.shape[1])


def dequantize_blocks(
    elements: Tensor, scales: Tensor, block: tuple[int | None, int | None], zero_points: Tensor | int = 0
) -> Tensor:
    """(element - zero point) * scale in float64, for elements that are not packed.

    `block` is the rows and the columns that share a scale, with None for all of them. The last block may be ragged.
    """

    def per_element(per_block: Tensor) -> Tensor:
        per_block = per_block.double()
        for axis, size in zip((-2, -1), block, strict=True):
            if size is not None and size > 1:
                per_block = per_block.repeat_interleave(size, axis).narrow(axis, 0, elements.shape[axis])
        return per_block

    zeros = per_element(zero_points) if isinstance(zero_points, Tensor) else zero_points
    return (elements.double() - zeros) * per_element(scales)
