"""The cases for the A8W4 rows of an aiter table, tuned or untuned."""

from dataclasses import dataclass
from pathlib import Path

from moeverify.cases.case import SORT_BLOCKS, Case
from moeverify.cases.layers import Layer
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.tables.reading import Row, read_rows

_SIZES = ("token", "model_dim", "inter_dim", "expert", "topk")
# What an A8W4 row holds in these columns, where the table has them.
_A8W4 = {
    "q_dtype_a": ("float8_e4m3fn", "float8_e4m3fnuz"),
    "q_dtype_w": ("float4_e2m1fn_x2",),
    "q_type": ("per_1x32",),
    "dtype": ("bfloat16",),
}


@dataclass(frozen=True)
class Shapes:
    cases: list[Case]
    # One sentence on the rows that were passed over, if there were any.
    remarks: list[str]


def read_shapes(path: Path) -> Shapes:
    cases: dict[Case, None] = {}
    others = []
    for row in read_rows(path, _SIZES):
        if _is_a8w4(row):
            cases |= dict.fromkeys(_cases_of(row))
        else:
            others.append(row.line)
    if not cases:
        raise UsageError(f"{path} has no A8W4 row (FP8 activations, FP4 weights, per_1x32 scales, gate and up)")
    lines = ", ".join(map(str, others[:20])) + ", ..." * (len(others) > 20)
    return Shapes(
        list(cases),
        [f"{path}: {len(others)} rows are not A8W4 and were passed over (lines {lines})."] * bool(others),
    )


def _is_a8w4(row: Row) -> bool:
    for name in _SIZES:
        row.integer(name)  # A damaged row is an error, not another kind of row.
    gate_and_up = "use_g1u1" not in row.cells or _flag(row, "use_g1u1")
    return gate_and_up and all(_member(row, name) in values for name, values in _A8W4.items() if name in row.cells)


def _cases_of(row: Row) -> list[Case]:
    tokens, model_dim, inter_dim, experts, top_k = map(row.integer, _SIZES)
    layer = Layer(
        model_dim,
        inter_dim,
        experts,
        top_k,
        activation=_member(row, "act_type") if "act_type" in row.cells else "silu",
        doweight_stage1="doweight_stage1" in row.cells and _flag(row, "doweight_stage1"),
    )
    block = row.integer("block_m") if row.cells.get("block_m") else 0
    if block not in (0, *SORT_BLOCKS):
        raise row.error(f"block_m must be one of {', '.join(map(str, SORT_BLOCKS))}, not {block}")
    if not layer.activation.isalnum():
        raise row.error(f"act_type is {row.text('act_type')!r}, which names no activation")
    try:
        return [parse_case(case_id) for case_id in layer.case_ids(tokens, block)]
    except UsageError as error:
        raise row.error(str(error.__context__)) from None


def _member(row: Row, column: str) -> str:
    """`silu` from `ActivationType.Silu`."""
    return row.text(column).rpartition(".")[2].lower()


def _flag(row: Row, column: str) -> bool:
    if row.integer(column) > 1:
        raise row.error(f"{column} must be 0 or 1, not {row.text(column)!r}")
    return bool(row.integer(column))
