"""What is wrong with a row's measurements. None of it affects a launch."""

from collections.abc import Iterator

from moeverify.tables.columns import ERRORS, FIGURES
from moeverify.tables.rows import Row

# The dense FP8 peak of the fastest gfx950 part, which FP4 weights do not raise.
_GFX950_PEAK_TFLOPS = 5000
# Tables give two decimals, and a spreadsheet may round the times as well.
_ABSOLUTE_SLACK = 0.011
_RELATIVE_SLACK = 0.01


def impossible_figures(row: Row) -> Iterator[str]:
    """A figure of 0 is one that was not recorded."""
    for name in FIGURES:
        if (row.real(name) or 0) < 0:
            yield f"{name} is negative: {row.real(name):g}"
    for name in ERRORS:
        if (row.real(name) or 0) > 1:
            yield f"{name} is {row.real(name):.1%}, which is more than everything"
    first, second, total = (row.real(name) for name in ("us1", "us2", "us"))
    if first is not None and second is not None and total is not None and _differ(total, first + second):
        yield f"us is {total:.8g}, but us1 + us2 is {first + second:.8g}"
    if row.is_a8w4 and total and total > 0:
        yield from _impossible_rates(row, total)


def _impossible_rates(row: Row, microseconds: float) -> Iterator[str]:
    if row.sizes is None or min(row.sizes) < 1:
        return
    tokens, model_dim, inter_dim, experts, top_k = row.sizes
    tflops = 6 * tokens * top_k * model_dim * inter_dim / (microseconds * 1e6)
    # As aiter counts: FP8 in and bf16 out, every expert, and a whole byte for each FP4 weight.
    bandwidth = (3 * tokens * model_dim + 3 * experts * inter_dim * model_dim) / (microseconds * 1e3)
    if row.gfx == "gfx950" and tflops > _GFX950_PEAK_TFLOPS:
        yield f"us is {microseconds:.8g}, which means {tflops:.0f} TFLOP/s; gfx950 peaks at {_GFX950_PEAK_TFLOPS}"
    for name, derived in (("tflops", tflops), ("bw", bandwidth)):
        stated = row.real(name)
        if stated and stated > 0 and _differ(stated, derived):
            yield f"{name} is {stated:.8g}, but the sizes and us give {derived:.2f}"


def _differ(stated: float, derived: float) -> bool:
    return abs(stated - derived) > _ABSOLUTE_SLACK + _RELATIVE_SLACK * abs(derived)
