"""Which routes are behind the errors in one expert's gradient. It is linear in their gates."""

import torch
from torch import Tensor

_MOST_ROUTES = 2048
_LEAST_ELEMENTS_PER_ROUTE = 8
# The share of the squared error that other gates must account for.
_LEAST_EXPLAINED = 0.9
_DEVIATIONS = 8


def misweighted(gates: Tensor, grad: Tensor, input: Tensor, result: Tensor) -> Tensor | None:
    """Which rows have another gate in `result` than in `gates`. None if no choice of gates gives it."""
    if not 0 < len(gates) <= min(_MOST_ROUTES, result.numel() // _LEAST_ELEMENTS_PER_ROUTE):
        return None
    error = result - (gates[:, None] * grad).T @ input
    gram = (grad @ grad.T) * (input @ input.T)
    if not (error.isfinite().all() and gram.isfinite().all()):
        return None
    inverse = torch.linalg.pinv(gram.cpu(), hermitian=True).to(gram.device)
    change = inverse @ ((grad @ error) * input).sum(1)
    residual = (error - (change[:, None] * grad).T @ input).square()
    if residual.sum() > (1 - _LEAST_EXPLAINED) * error.square().sum():
        return None
    # A permitted rounding of a gate is no fault, however clearly it shows.
    floor = torch.maximum(_DEVIATIONS * (residual.mean() * inverse.diagonal()).sqrt(), gates.abs() * 2.0**-7)
    found: Tensor = change.abs() > floor + 2.0**-30 * gates.abs().max()
    return found if found.any() else None
