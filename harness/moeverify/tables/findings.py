"""All that is wrong with the rows of some tables. An error is a row that would launch wrongly."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from moeverify.tables.columns import ACTIVATIONS, FIGURES, GROUPED_TILING, KERNELS, KEY, MORE_KEY, OWN_KEY
from moeverify.tables.figures import impossible_figures
from moeverify.tables.launches import launch_faults, shift_reaches_launch
from moeverify.tables.rows import Row

_LAUNCH = (*KERNELS, "block_m", "ksplit", "run_1stage", "xbf16", "flat", *GROUPED_TILING)


@dataclass(frozen=True)
class Finding:
    row: Row
    affects_launch: bool
    message: str

    @property
    def is_error(self) -> bool:
        return self.affects_launch and not self.row.is_fallback

    def __str__(self) -> str:
        return f"{self.row.path}:{self.row.line}: {'error' if self.is_error else 'warning'}: {self.message}"


def check_rows(rows: Iterable[Row]) -> list[Finding]:
    """In the order of the rows, which may come from several files."""
    findings: list[Finding] = []
    first_by_key: dict[Hashable, Row] = {}
    for row in rows:
        findings += _shortness(row)
        findings += (Finding(row, True, fault) for fault in launch_faults(row))
        if all(row.values[name] is not None for name in KEY if name in row.values):
            first = first_by_key.setdefault(_key(row), row)
            findings += [] if first is row else [_duplicate(row, first)]
        findings += (Finding(row, False, defect) for defect in _harmless_defects(row))
    return findings


def _shortness(row: Row) -> Iterator[Finding]:
    if row.shifted:
        message = f"short row: a field is missing, so these may be shifted and are not read: {', '.join(row.shifted)}"
        yield Finding(row, shift_reaches_launch(row), message)
    elif row.lacking:
        # aiter reads an absent cell as NaN, which no launch survives in these columns.
        is_needed = row.is_tuned and any(name in ("block_m", "kernelName1") for name in row.lacking)
        yield Finding(row, is_needed, f"short row: it has no field for {', '.join(row.lacking)}")


def _key(row: Row) -> Hashable:
    looked_up_by = (row.values.get(name) for name in ("cu_num", *KEY, *MORE_KEY, *OWN_KEY))
    return row.is_tuned, row.is_grouped, row.is_fallback, row.gfx, *looked_up_by


def _duplicate(row: Row, first: Row) -> Finding:
    where = f"duplicate key: the same as {first.path}:{first.line}"
    known = [name for name in _LAUNCH if name not in row.shifted and name not in first.shifted]
    if differing := [name for name in known if (row.values.get(name) or None) != (first.values.get(name) or None)]:
        # Of grouped rows, aiter takes the fastest by design.
        return Finding(row, not row.is_grouped, f"{where}, with another {', '.join(differing)}; only one can launch")
    return Finding(row, False, where)


def _harmless_defects(row: Row) -> Iterator[str]:
    activation = row.text("act_type")
    if activation and activation.rpartition(".")[2] not in ACTIVATIONS:
        yield f"act_type is {activation}, which is none of {', '.join(ACTIVATIONS)}"
    yield from (problem for name, problem in row.unreadable.items() if name in FIGURES)
    yield from impossible_figures(row)
