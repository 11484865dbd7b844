"""The operands of dgrad, whose sums run over N and a token's routes."""

from torch import Tensor

from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes
from moeverify.ops._gradients.operands import by_token, draw_factors, exponent_reach, spread_tokens
from moeverify.ops.dgrad import DgradCase
from moeverify_references.formats import power_of_two


def draw_operands(case: DgradCase, routes: Routes, draws: Draws) -> tuple[Tensor, Tensor, float]:
    grad, weight, quantum = draw_factors(case, draws, case.summed_routes * case.N, (case.E, case.N, case.K))
    if case.data == "wide":
        _spread_over_binades(case, draws, by_token(case, grad), weight)
        spread_tokens(case, routes, draws, grad)
    elif case.data == "cancel":
        _pair_up(routes, by_token(case, grad), weight)
    return grad, weight, quantum


def _spread_over_binades(case: DgradCase, draws: Draws, grad: Tensor, weight: Tensor) -> None:
    reach = exponent_reach(case)
    # The factor of each n cancels in the product, so that no term drowns the others.
    terms = draws.integers("term exponent", -reach, reach, case.N)
    grad *= power_of_two(draws.integers("token exponent", -reach, reach, case.T)[:, None, None] + terms).float()
    weight *= power_of_two(draws.integers("weight exponent", -reach, reach // 2, case.K) - terms[:, None]).float()
    weight[..., 1:][..., draws.one_in("zero column", 8, case.K - 1)] = 0


def _pair_up(routes: Routes, grad: Tensor, weight: Tensor) -> None:
    """Each odd term undoes seven eighths of the one before it."""
    paired, cancelling = grad.shape[-1] // 2 * 2, ~routes.anchors
    weight[:, 1:paired:2] = weight[:, 0:paired:2]
    grad[cancelling, :, 1:paired:2] = grad[cancelling, :, 0:paired:2] * -0.875
