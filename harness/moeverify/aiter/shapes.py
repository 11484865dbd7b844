"""The cases for the rows of an aiter table, tuned or untuned."""

from collections import defaultdict
from pathlib import Path

from moeverify.aiter.columns import KERNELS, KEY, QUANTISATION
from moeverify.aiter.rows import Row, read_rows
from moeverify.cases.case import SORT_BLOCKS, Case
from moeverify.cases.layers import Layer, Shapes, require_affordable, some_of
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.ops.reduce import ReduceCase
from moeverify.ops.stage2 import Stage2Case
from moeverify.product import A8W4

_ANY_TOP_K = "whose topk is -1 (any, under expert parallelism) were passed over"
_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz")
_PLAIN = {"bfloat16": "bf16", "float16": "fp16"}
# By q_type, the formats of (activations, weights) in FP8 or int8. Its per_1x128 weights are in square blocks.
_BLOCKS = {
    "per_Tensor": ("tensor", "tensor"),
    "per_Token": ("row", "row"),
    "per_1x128": ("1x128", "128x128"),
    "per_128x128": ("1x128", "128x128"),
}
_PER_32 = {**_PLAIN, **dict.fromkeys(_FP8, "mxfp8"), "float4_e2m1fn_x2": "mxfp4", "int4": "uint4.1x32"}


def read_shapes(path: Path) -> Shapes:
    cases: dict[Case, None] = {}
    lines: defaultdict[str, list[int]] = defaultdict(list)
    for row in read_rows(path):
        _require_readable(row, *KEY)  # A damaged row is an error, not another kind of row.
        if row.serves_any_top_k:
            lines[_ANY_TOP_K].append(row.line)
        elif formats := _formats_of(row):
            cases |= dict.fromkeys(_cases_of(row, formats))
            if formats != A8W4:
                lines[f"in {' with '.join(formats)} go only to a kernel that declares those formats"].append(row.line)
        else:
            lines["in no known formats, or with no up projection, were passed over"].append(row.line)
    if not cases:
        but = " with a real topk: -1 stands for any, and a case needs one" if _ANY_TOP_K in lines else ""
        raise UsageError(f"{path} has no row in known formats, with gate and up{but}")
    remarks = [f"{path}: the rows {fate}, {len(own)} in all (lines {some_of(own)})." for fate, own in lines.items()]
    return Shapes(list(cases), remarks)


def _formats_of(row: Row) -> tuple[str, ...] | None:
    if row.is_a8w4:
        return A8W4
    result, a, w, kind = (row.text(name).partition(".")[2] for name in QUANTISATION)
    if row.values.get("use_g1u1", 1) != 1 or (result or "bfloat16") != (a if a in _PLAIN else "bfloat16"):
        return None
    if kind == "No" and a == w and a in _PLAIN:
        return _PLAIN[a], _PLAIN[w]
    if kind == "per_1x32" and a != "int4" and a in _PER_32 and w in _PER_32.keys() - _PLAIN:
        return _PER_32[a], _PER_32[w]
    if kind in _BLOCKS and a == w and a in (*_FP8, "int8"):
        return tuple(f"{'fp8' if a in _FP8 else a}.{block}" for block in _BLOCKS[kind])
    return None


def _cases_of(row: Row, formats: tuple[str, ...]) -> list[Case]:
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
        if formats == A8W4:
            raise row.error(f"block_m must be one of {', '.join(map(str, SORT_BLOCKS))}, not {block}")
        block = 0  # Some kernels of the other formats do not sort their routes at all.
    try:
        first, second = (
            parse_case(case_id).but(a_format=formats[0], w_format=formats[1])
            for case_id in layer.case_ids(tokens, block)
        )
        cases = [
            _with_opus_plan(first, row, "kernelName1"),
            *_with_buffer_and_reduce(_with_opus_plan(second, row, "kernelName2")),
        ]
        for case in cases:
            require_affordable(case)
    except UsageError as error:
        raise row.error(str(error.__context__ or error)) from None
    return cases


def _with_opus_plan(case: Case, row: Row, column: str) -> Case:
    if not row.names_opus(column) or not row.is_a8w4:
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
