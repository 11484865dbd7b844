"""Stage 2's buffer of routes: how a kernel returns it, and what storing a route in MXFP8 may do to it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeverify.verdict.estimate import Estimate
from moeverify.verdict.output import Output, OutputForm, checked_tensor
from moeverify_references import E4M3FN, decode_e8m0
from moeverify_references.formats import round_to, spacing
from moeverify_references.route_out import GROUP, route_scale_codes, split_route_out


@dataclass(frozen=True)
class RouteOutForm(OutputForm):
    """One uint8 row for each route, which holds its codes and then its scales."""

    block: int = field(default=GROUP, kw_only=True)

    def read(self, returned: object) -> Output:
        buffer = checked_tensor(
            "route-out", returned, (self.rows, self.width + self.width // GROUP), [torch.uint8], self.device
        )
        codes, scales = split_route_out(torch.unflatten(buffer, 0, (self.axes["token"], self.axes["slot"])))
        return Output(codes.view(torch.float8_e4m3fn), scales)


def maybe_in_route_out(route: Estimate) -> Estimate:
    """Allow the rounding to MXFP8 route-out under any scale that the interval allows, or none."""
    finest, coarsest = (_scales(size) for size in (route.least, route.largest))
    # The scale changes only how subnormal elements round, and no finer grid rounds past a point of the coarsest.
    step = spacing(torch.zeros((), dtype=torch.float64, device=finest.device), E4M3FN) * coarsest

    def stored(values: Tensor, outward: int) -> Tensor:
        nearest = round_to(values / coarsest, E4M3FN) * coarsest
        depends_on_scale = (finest != coarsest) & (values.abs() < E4M3FN.least_normal * coarsest)
        return torch.where(depends_on_scale, outward * (outward * values / step).ceil() * step, nearest)

    low, high = stored(route.low, outward=-1), stored(route.high, outward=1)
    rounding = torch.maximum(
        (stored(route.value, -1) - route.value).abs(), (stored(route.value, 1) - route.value).abs()
    )
    # An error that pushes the value over a midpoint can count twice.
    return Estimate(
        route.value,
        torch.minimum(route.low, low),
        torch.maximum(route.high, high),
        2 * route.drift,
        torch.hypot(2 * route.noise, rounding),
    )


def _scales(sizes: Tensor) -> Tensor:
    amax = torch.unflatten(sizes, -1, (sizes.shape[-1] // GROUP, GROUP)).amax(-1)
    return decode_e8m0(route_scale_codes(amax)).repeat_interleave(GROUP, -1)
