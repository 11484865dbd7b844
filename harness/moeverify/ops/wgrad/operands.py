"""The operands of wgrad, whose sums run over an expert's routes."""

from torch import Tensor

from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes
from moeverify.ops._gradients.operands import by_token, draw_factors, exponent_reach, spread_tokens
from moeverify.ops.wgrad import WgradCase
from moeverify_references.formats import power_of_two


def draw_operands(case: WgradCase, routes: Routes, draws: Draws) -> tuple[Tensor, Tensor, float]:
    most_routes = max(1, int(routes.topk_ids[routes.live].bincount(minlength=1).max()))
    grad, input, quantum = draw_factors(case, draws, most_routes, (case.input_rows, case.K))
    if case.data == "wide":
        _spread_over_binades(case, draws, by_token(case, grad), by_token(case, input))
        spread_tokens(case, routes, draws, grad)
    elif case.data == "cancel":
        _pair_up(routes, by_token(case, grad), by_token(case, input))
    return grad, input, quantum


def _spread_over_binades(case: WgradCase, draws: Draws, grad: Tensor, input: Tensor) -> None:
    reach = exponent_reach(case)
    # A token's factor cancels in the product, so that no token drowns the others.
    tokens = draws.integers("token exponent", -reach, reach, case.T)[:, None, None]
    grad *= power_of_two(draws.integers("grad exponent", -reach, reach, case.N) + tokens).float()
    input *= power_of_two(draws.integers("input exponent", -reach, reach // 2, case.K) - tokens).float()
    input[..., 1:][..., draws.one_in("zero column", 8, case.K - 1)] = 0


def _pair_up(routes: Routes, grad: Tensor, input: Tensor) -> None:
    """Each odd token takes the routes of the token before it, and undoes seven eighths of its effect."""
    paired = len(grad) // 2 * 2
    for rows in (routes.topk_ids, routes.topk_weights, grad, input):
        rows[0:paired:2] = rows[1:paired:2]
    grad[1:paired:2] *= -0.875
