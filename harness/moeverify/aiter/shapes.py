"""The cases for the A8W4 rows of an aiter table, tuned or untuned."""

from dataclasses import dataclass
from pathlib import Path

from moeverify.aiter.columns import KERNELS, KEY
from moeverify.aiter.rows import Row, read_rows
from moeverify.cases.case import SORT_BLOCKS, Case
from moeverify.cases.layers import Layer
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.ops.reduce import ReduceCase
from moeverify.ops.stage2 import Stage2Case

MOST_CASE_BYTES = 1 << 40

_MOST_LISTED_LINES = 20


@dataclass(frozen=True)
class Shapes:
    cases: list[Case]
    # A sentence for each kind of row that was passed over.
    remarks: list[str]


def read_shapes(path: Path) -> Shapes:
    cases: dict[Case, None] = {}
    others, without_top_k = [], []
    for row in read_rows(path):
        _require_readable(row, *KEY)  # A damaged row is an error, not another kind of row.
        if row.serves_any_top_k:
            without_top_k.append(row.line)
        elif row.is_a8w4:
            cases |= dict.fromkeys(_cases_of(row))
        else:
            others.append(row.line)
    if not cases:
        but = " with a real topk: -1 stands for any, and a case needs one" if without_top_k else ""
        raise UsageError(f"{path} has no A8W4 row (FP8 activations, FP4 weights, per_1x32 scales, gate and up){but}")
    passed_over = {"that are not A8W4": others, "whose topk is -1 (any, under expert parallelism)": without_top_k}
    return Shapes(list(cases), [_remark(path, kind, lines) for kind, lines in passed_over.items() if lines])


def _remark(path: Path, kind: str, lines: list[int]) -> str:
    listed = ", ".join(map(str, lines[:_MOST_LISTED_LINES]))
    if len(lines) > _MOST_LISTED_LINES:
        listed += ", ..."
    return f"{path}: the rows {kind}, {len(lines)} in all, were passed over (lines {listed})."


def _cases_of(row: Row) -> list[Case]:
    _require_readable(row, "block_m", *KERNELS)
    assert row.sizes is not None
    tokens, model_dim, inter_dim, experts, top_k = row.sizes
    layer = Layer(
        model_dim,
        inter_dim,
        experts,
        top_k,
        activation=row.text("act_type").rpartition(".")[2].lower() if "act_type" in row.values else "silu",
        doweight_stage1=bool(row.integer("doweight_stage1")),
    )
    block = row.integer("block_m") or 0
    if block not in (0, *SORT_BLOCKS):
        raise row.error(f"block_m must be one of {', '.join(map(str, SORT_BLOCKS))}, not {block}")
    try:
        first, second = (parse_case(case_id) for case_id in layer.case_ids(tokens, block))
        cases = [
            _with_opus_plan(first, row, "kernelName1"),
            *_with_buffer_and_reduce(_with_opus_plan(second, row, "kernelName2")),
        ]
    except UsageError as error:
        raise row.error(str(error.__context__ or error)) from None
    for case in cases:
        size = case.cost().operand_bytes + case.cost().output_bytes
        if size > MOST_CASE_BYTES:
            raise row.error(f"{case.op} takes {size >> 30} GiB, beyond the limit of {MOST_CASE_BYTES >> 30} for a case")
    return cases


def _with_opus_plan(case: Case, row: Row, column: str) -> Case:
    if not row.names_opus(column):
        return case
    plan = case.domains()["plan"].parse(column, row.text(column))
    return case.but(plan=plan, **({"block_size_m": case.block_size_m} if row.integer("block_m") else {}))


def _with_buffer_and_reduce(case: Case) -> list[Case]:
    """Under a plan with a buffer of routes, that buffer and its reduce are also judged apart."""
    assert isinstance(case, Stage2Case)
    if case.plan is None or case.out_mode == "atomic":
        return [case]
    summing = ReduceCase.of(T=case.T, E=case.E, top_k=case.top_k, D=case.D, plan=case.plan)
    return [case, case.but(reduce=False), summing]


def _require_readable(row: Row, *columns: str) -> None:
    for name in columns:
        if name in row.unreadable:
            raise row.error(row.unreadable[name])
        if name in row.shifted:
            raise row.error(f"a field is missing, so {name} may hold another column's value")
