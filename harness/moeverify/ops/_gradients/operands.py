"""The two factors of a gradient, for each family of data."""

import math

import torch
from torch import Tensor

from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes
from moeverify.ops._gradients import GradientCase
from moeverify_references.formats import power_of_two

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# With this many terms of at most 12 quanta, sums nearly always fit bf16's 8 bits.
_SPARSE_TERMS = 24
# The expected sum of magnitudes, in quanta, that still leaves fp32 sums exact.
_DENSE_MAGNITUDE = 1 << 21


def draw_factors(case: GradientCase, draws: Draws, terms: int, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, float]:
    """(grad, the other operand, a power of two that divides their products or 0), for sums of up to `terms`."""
    grad_shape, (_, other) = (case.grad_rows, case.N), case.operands
    # Keeps a sum of one sign within fp16's range.
    headroom = 2.0 ** -max(0, terms.bit_length() - 10)
    match case.data:
        case "exact":
            period = min(case.N, math.ceil(terms / _SPARSE_TERMS))
            phase = draws.integers("phase", 0, period - 1, case.grad_rows)[:, None]
            kept = torch.arange(case.N, device=draws.device) % period == phase
            return draws.nonzero("grad", 2, *grad_shape) * kept, draws.nonzero(other, 3, *shape), 1.0
        case "rounding":
            most = max(1, min(63, math.isqrt(_DENSE_MAGNITUDE // terms)))
            grad = draws.nonzero("grad", most, *grad_shape) * 2.0**-4
            return grad, draws.nonzero(other, most, *shape) * 2.0**-4, 2.0**-8
        case "constant":
            grad = torch.full(grad_shape, headroom, device=draws.device)
            return grad, torch.ones(shape, device=draws.device), headroom
        case "positive":
            return draws.bell("grad", *grad_shape).abs() * headroom, draws.bell(other, *shape).abs(), 0.0
        case _:
            return draws.bell("grad", *grad_shape), draws.bell(other, *shape), 0.0


def by_token(case: GradientCase, rows: Tensor) -> Tensor:
    """A view as [T, 1 or top_k, width]."""
    return torch.unflatten(rows, 0, (case.T, len(rows) // max(1, case.T)))


def exponent_reach(case: GradientCase) -> int:
    """For wide data. A few factors of up to 2**this leave a product normal."""
    return 2 if case.dtype == "fp16" else 40


def spread_tokens(case: GradientCase, routes: Routes, draws: Draws, grad: Tensor) -> None:
    """Move a power of two from each token's grad to its gates, and give some tokens a grad of zeros."""
    reach, rows = exponent_reach(case), by_token(case, grad)
    if case.gated:
        gates = power_of_two(draws.integers("gate exponent", -reach // 2, reach // 8, case.T)).float()[:, None]
        routes.topk_weights.mul_(gates)
        rows /= gates[..., None]
    rows[draws.one_in("zero token", 8, case.T) & ~routes.anchors] = 0
