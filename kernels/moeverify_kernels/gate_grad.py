"""The gradient of the gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeverify_kernels.arguments import common_dtype, require_shape

_ROUTES, _COLUMNS = 16, 256


def moe_gate_grad(grad: Tensor, route_out: Tensor, topk_ids: Tensor, num_experts: int) -> Tensor:
    """The dot product of grad[t] and route_out[t, s], as fp32 [T, top_k]. It reads no row of a dropped route."""
    common_dtype(grad=grad, route_out=route_out)
    (tokens, top_k), width = topk_ids.shape, grad.shape[1]
    require_shape("grad", grad, tokens, width)
    require_shape("route_out", route_out, tokens, top_k, width)
    out = grad.new_empty((tokens, top_k), dtype=torch.float32)
    if out.numel():
        strided = ((tensor, *tensor.stride()) for tensor in (grad, route_out, topk_ids))
        _gate_grad[(triton.cdiv(out.numel(), _ROUTES),)](
            out, *strided, out.numel(), top_k, num_experts, width, _ROUTES, _COLUMNS
        )
    return out


moe_gate_grad.__dict__["moeverify"] = {"op": "gate_grad", "deterministic": True, "accepts": ["large_ids"]}


@triton.jit(do_not_specialize=["routes", "top_k", "experts"])
def _gate_grad(
    out: tl.tensor,
    grad: tl.tuple,
    rows: tl.tuple,
    ids: tl.tuple,
    routes: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    ROUTES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    route = (tl.program_id(0) * ROUTES + tl.arange(0, ROUTES))[:, None]
    token, slot = (route // top_k).to(tl.int64), (route % top_k).to(tl.int64)
    expert = tl.load(ids[0] + token * ids[1] + slot * ids[2], route < routes, -1)
    total = tl.zeros((ROUTES, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        column = (first + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        inside = (expert >= 0) & (expert < experts) & (column < width)
        outer = tl.load(grad[0] + token * grad[1] + column * grad[2], inside, 0.0)
        row = tl.load(rows[0] + token * rows[1] + slot * rows[2] + column * rows[3], inside, 0.0)
        total += outer.to(tl.float32) * row.to(tl.float32)
    tl.store(out + route, tl.sum(total, 1, keep_dims=True), route < routes)
