"""The operands of wgrad, for each family of data."""

import math

import torch
from torch import Tensor

from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes
from moeverify.ops.wgrad import WgradCase
from moeverify_references.formats import power_of_two

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# With this many terms of at most 12 quanta, sums nearly always fit bf16's 8 bits.
_SPARSE_TERMS = 24
# The expected sum of magnitudes, in quanta, that still leaves fp32 sums exact.
_DENSE_MAGNITUDE = 1 << 21


def draw_operands(case: WgradCase, routes: Routes, draws: Draws) -> tuple[dict[str, Tensor], float]:
    """(grad and input, a power of two that divides their products or 0)."""
    grad_shape = (case.routes if case.grad_per_route else case.T, case.N)
    input_shape = (case.routes if case.input_per_route else case.T, case.K)
    most_routes = max(1, int(routes.topk_ids[routes.live].bincount(minlength=1).max()))
    # Keeps a sum of one sign within fp16's range.
    headroom = 2.0 ** -max(0, most_routes.bit_length() - 10)
    quantum = 0.0
    match case.data:
        case "exact":
            period = min(case.N, math.ceil(most_routes / _SPARSE_TERMS))
            phase = draws.integers("phase", 0, period - 1, grad_shape[0])[:, None]
            kept = torch.arange(case.N, device=draws.device) % period == phase
            grad, input = (
                draws.nonzero("grad", 2, *grad_shape) * kept,
                draws.nonzero("input", 3, *input_shape),
            )
            quantum = 1.0
        case "rounding":
            most = max(1, min(63, math.isqrt(_DENSE_MAGNITUDE // most_routes)))
            grad = draws.nonzero("grad", most, *grad_shape) * 2.0**-4
            input = draws.nonzero("input", most, *input_shape) * 2.0**-4
            quantum = 2.0**-8
        case "constant":
            grad = torch.full(grad_shape, headroom, device=draws.device)
            input, quantum = torch.ones(input_shape, device=draws.device), headroom
        case "positive":
            grad, input = (
                draws.bell("grad", *grad_shape).abs() * headroom,
                draws.bell("input", *input_shape).abs(),
            )
        case _:
            grad, input = draws.bell("grad", *grad_shape), draws.bell("input", *input_shape)
    by_token = [rows.unflatten(0, (case.T, len(rows) // max(1, case.T))) for rows in (grad, input)]
    if case.data == "wide":
        _spread_over_binades(case, routes, draws, *by_token)
    elif case.data == "cancel":
        _pair_up(routes, *by_token)
    operands = {"grad": grad.to(DTYPES[case.dtype]), "input": input.to(DTYPES[case.dtype])}
    if case.extra == "nan_under_zero_gate" and case.gated:
        silent = (routes.topk_weights == 0).all(1)
        for rows in operands.values():
            rows[silent.repeat_interleave(len(rows) // max(1, case.T))] = torch.nan
    return operands, quantum


def _spread_over_binades(case: WgradCase, routes: Routes, draws: Draws, grad: Tensor, input: Tensor) -> None:
    reach = 2 if case.dtype == "fp16" else 40
    # A token's factor cancels in the product, so that no token drowns the others.
    tokens = draws.integers("token exponent", -reach, reach, case.T)[:, None, None]
    grad *= power_of_two(draws.integers("grad exponent", -reach, reach, case.N) + tokens).float()
    input *= power_of_two(draws.integers("input exponent", -reach, reach // 2, case.K) - tokens).float()
    if case.gated:
        gates = power_of_two(draws.integers("gate exponent", -reach // 2, reach // 8, case.T)).float()[:, None]
        routes.topk_weights.mul_(gates)
        grad /= gates[..., None]
    grad[draws.one_in("zero token", 8, case.T) & ~routes.anchors] = 0
    input[..., 1:][..., draws.one_in("zero column", 8, case.K - 1)] = 0


def _pair_up(routes: Routes, grad: Tensor, input: Tensor) -> None:
    """Each odd token takes the routes of the token before it, and undoes seven eighths of its effect."""
    paired = len(grad) // 2 * 2
    for rows in (routes.topk_ids, routes.topk_weights, grad, input):
        rows[0:paired:2] = rows[1:paired:2]
    grad[1:paired:2] *= -0.875
