"""All that is wrong with the rows of some tables. An error is a row that would launch wrongly."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from moeverify.aiter.columns import ACTIVATIONS, ERRORS, FIGURES, GROUPED_TILING, KERNELS, KEY, MORE_KEY, OWN_KEY
from moeverify.aiter.launches import launch_faults, shift_reaches_launch
from moeverify.aiter.rows import Row

_LAUNCH = (*KERNELS, "block_m", "ksplit", "run_1stage", "xbf16", "flat", *GROUPED_TILING)

# The dense FP8 peak of the fastest gfx950 part, which FP4 weights do not raise.
_GFX950_PEAK_TFLOPS = 5000
# Tables give two decimals, and a spreadsheet may round the times as well.
_ABSOLUTE_SLACK = 0.011
_RELATIVE_SLACK = 0.01


@dataclass(frozen=True)
class RowFinding:
    row: Row
    affects_launch: bool
    message: str

    @property
    def is_error(self) -> bool:
        return self.affects_launch and not self.row.is_fallback

    def __str__(self) -> str:
        return f"{self.row.path}:{self.row.line}: {'error' if self.is_error else 'warning'}: {self.message}"


def check_rows(rows: Iterable[Row]) -> list[RowFinding]:
    """In the order of the rows, which may come from several files."""
    findings: list[RowFinding] = []
    first_by_key: dict[Hashable, Row] = {}
    for row in rows:
        findings += _shortness(row)
        findings += (RowFinding(row, True, fault) for fault in launch_faults(row))
        if all(row.values[name] is not None for name in KEY if name in row.values):
            first = first_by_key.setdefault(_key(row), row)
            findings += [] if first is row else [_duplicate(row, first)]
        findings += (RowFinding(row, False, defect) for defect in _harmless_defects(row))
    return findings


def _shortness(row: Row) -> Iterator[RowFinding]:
    if row.shifted:
        message = f"short row: a field is missing, so these may be shifted and are not read: {', '.join(row.shifted)}"
        yield RowFinding(row, shift_reaches_launch(row), message)
    elif row.lacking:
        # aiter reads an absent cell as NaN, which no launch survives in these columns.
        is_needed = row.is_tuned and any(name in ("block_m", "kernelName1") for name in row.lacking)
        yield RowFinding(row, is_needed, f"short row: it has no field for {', '.join(row.lacking)}")


def _key(row: Row) -> Hashable:
    looked_up_by = (row.values.get(name) for name in ("cu_num", *KEY, *MORE_KEY, *OWN_KEY))
    return row.is_tuned, row.is_grouped, row.is_fallback, row.gfx, *looked_up_by


def _duplicate(row: Row, first: Row) -> RowFinding:
    where = f"duplicate key: the same as {first.path}:{first.line}"
    known = [name for name in _LAUNCH if name not in row.shifted and name not in first.shifted]
    if differing := [name for name in known if (row.values.get(name) or None) != (first.values.get(name) or None)]:
        # Of grouped rows, aiter takes the fastest by design.
        return RowFinding(row, not row.is_grouped, f"{where}, with another {', '.join(differing)}; only one can launch")
    return RowFinding(row, False, where)


def _harmless_defects(row: Row) -> Iterator[str]:
    activation = row.text("act_type")
    if activation and activation.rpartition(".")[2] not in ACTIVATIONS:
        yield f"act_type is {activation}, which is none of {', '.join(ACTIVATIONS)}"
    yield from (problem for name, problem in row.unreadable.items() if name in FIGURES)
    yield from impossible_figures(row)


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
