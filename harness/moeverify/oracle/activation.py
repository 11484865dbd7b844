"""An estimate carried through a gated activation."""

import torch

from moeverify.oracle.estimate import Estimate
from moeverify_references import Activation
from moeverify_references.formats import FP32, round_to

# The absolute error allowed to sigmoid, tanh and the normal distribution function. It is absolute because
# sound formulas such as 1 + erf(x) and 2 * sigmoid(2 * x) - 1 cancel.
FUNCTION_ERROR = 2.0**-20
# The relative error allowed to the products, quotients and constants round them.
ARITHMETIC_ERROR = 2.0**-21
# From here on sigmoid is 1 in float64, and so with any hardware exp2 and reciprocal.
SATURATED = 40.0
# No activation's third derivative is larger than this, and from the next on they are all but straight.
_MOST_CURVATURE, _FLAT = 2.0, 20.0


def activated(activation: Activation, g: Estimate, u: Estimate) -> Estimate:
    ramp, switch, up = g.through(activation.ramp), g.through(activation.switch), u.through(activation.up)
    saturated = (ramp.low >= SATURATED) & (activation.name == "silu")
    error = torch.full_like(g.value, FUNCTION_ERROR)
    if activation.name == "situv2":
        ramp = ramp.widened(activation.situ_beta * error)
        up = up.widened(activation.situ_linear_beta * error)
    elif activation.name == "swiglu":
        # It may be expanded to x * u + x, whose rounding errors do not shrink when u is near -1.
        up = up.widened(torch.full_like(error, ARITHMETIC_ERROR))
    h = ramp * switch.widened(error * ~saturated) * up
    exact = saturated & (h.low == h.high) & (round_to(h.value, FP32) == h.value)
    return h.widened(ARITHMETIC_ERROR * h.largest * ~exact)


def slopes(
    activation: Activation, g: Estimate, u: Estimate, error: float = FUNCTION_ERROR
) -> tuple[Estimate, Estimate]:
    """The derivatives of the activation by g and by u. `error` is the absolute one of its sigmoid."""
    width, limit = g.high - g.low, activation.limit
    is_curved = g.least < _FLAT
    inner_extremum = _MOST_CURVATURE / 8 * width**2 * is_curved + width * ((g.low <= limit) & (g.high > limit))
    of_function = error * (1 + 2 * g.largest * (1 + (activation.name == "gelu_tanh") * g.largest**2 * is_curved))
    by_gate = g.through_any(activation.gate_slope).widened(inner_extremum, torch.zeros_like(width)).widened(of_function)
    gate = g.through(activation.ramp) * g.through(activation.switch).widened(torch.full_like(width, error))
    products = by_gate * u.through(activation.up), gate * u.through_any(activation.up_slope)
    return products[0].widened(ARITHMETIC_ERROR * products[0].largest), products[1].widened(
        ARITHMETIC_ERROR * products[1].largest
    )
