"""The cases that a config must also pass before it enters a table."""

from contextlib import suppress
from functools import cache

from moeverify.cases import grids
from moeverify.cases.case import Case
from moeverify.errors import UsageError
from moeverify.tuning.entries import key_fields, sizes_of
from moeverify_kernels.tuned import rounded_tokens

_ROUND_WIDTH = 256


@cache
def boundary_cases(case: Case) -> list[Case]:
    """Both ends of the tokens that its entry will serve, and the op's own boundaries under the same options."""
    cases = [
        _harder(case.but(T=case.T // 2 + 1), routing="hot", data="rounding"),
        _harder(case.but(T=max(1, case.T - 1)), routing="dropped"),
        _harder(case.but(T=max(case.T, rounded_tokens(case.T))), routing="skewed", data="rounding"),
    ]
    options = {name: value for name, value in key_fields(case).items() if name not in sizes_of(case)}
    boundaries = list(grids.boundaries(type(case)))
    # A kernel or a plan that refuses ragged widths must still meet ragged sort blocks.
    round_widths = dict.fromkeys(case.dimensions(), _ROUND_WIDTH)
    boundaries += [found.but(**round_widths) for found in boundaries if found.routing == "hot"]
    for boundary in boundaries:
        with suppress(UsageError):  # A plan or a padding rules some sizes out.
            cases.append(boundary.but(**options))
    return [found for found in dict.fromkeys(cases) if found.is_meaningful()]


def _harder(case: Case, **changes: str) -> Case:
    for name, value in changes.items():
        with suppress(UsageError):  # Not every op has every field.
            case = case.but(**{name: value})
    return case
