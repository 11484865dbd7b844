"""Why a row would not launch as it says."""

from collections.abc import Iterator

from moeverify.aiter.columns import FIGURES, KERNELS, LAST_COLUMNS, SIZES, Value, cell_value
from moeverify.aiter.rows import Row
from moeverify_kernels.opus_plans import OpusPlan, opus_plan

_MX_BLOCK = 32
_OPUS_NEEDS: dict[str, Value] = {
    "dtype": "torch.bfloat16",
    "q_dtype_a": "torch.float8_e4m3fn",
    "q_dtype_w": "torch.float4_e2m1fn_x2",
    "q_type": "QuantType.per_1x32",
    "use_g1u1": 1,
    "run_1stage": 0,
}
_OPUS_ACTIVATIONS = ("ActivationType.Silu", "ActivationType.Swiglu", "ActivationType.Situv2")


def launch_faults(row: Row) -> Iterator[str]:
    yield from (problem for name, problem in row.unreadable.items() if name not in FIGURES)
    yield from _illegal_sizes(row)
    if any(map(row.names_opus, KERNELS)):
        yield from _unknown_names(row)
        yield from _unmet_needs(row)
    for plan in (row.stage1_plan, row.stage2_plan):
        if plan:
            yield from _wrong_block(row, plan)
    yield from _objections_of_plans(row)


def shift_reaches_launch(row: Row) -> bool:
    """The last flags only matter to a one-stage kernel, which aiter chooses by what stands under run_1stage."""
    if any(name not in (*FIGURES, *LAST_COLUMNS) for name in row.shifted):
        return True
    try:
        one_stage = cell_value("run_1stage", row.shifted.get("run_1stage", ""), ".") or row.integer("run_1stage")
    except ValueError:
        return True
    return bool(one_stage) and any(name not in (*FIGURES, "_tag") for name in row.shifted)


def _illegal_sizes(row: Row) -> Iterator[str]:
    for name in SIZES:
        size = row.integer(name)
        is_placeholder = name == "topk" and row.serves_any_top_k
        if size is not None and size < 1 and not is_placeholder:
            yield f"{name} must be at least 1, not {size}"
        elif size and name.endswith("_dim") and size % _MX_BLOCK and row.is_a8w4:
            yield f"{name} must be a multiple of the MX block of {_MX_BLOCK}, not {size}"
    if row.sizes and row.sizes.top_k > row.sizes.experts > 0:
        yield f"topk is {row.sizes.top_k}, but there are only {row.sizes.experts} experts"


def _unknown_names(row: Row) -> Iterator[str]:
    for column, plan in zip(KERNELS, (row.stage1_plan, row.stage2_plan), strict=True):
        if row.names_opus(column) and plan is None:
            try:
                opus_plan(row.text(column))
            except ValueError as error:
                yield f"{column}: {error}"
            else:
                yield f"{column} names a kernel of the other stage: {row.text(column)}"


def _unmet_needs(row: Row) -> Iterator[str]:
    if row.gfx not in (None, "gfx950"):
        inferred = "" if row.text("gfx") else f", which cu_num {row.integer('cu_num')} stands for"
        yield f"Opus kernels need gfx950, not {row.gfx}{inferred}"
    for name, needed in _OPUS_NEEDS.items():
        if row.values.get(name) not in (None, needed):
            yield f"Opus kernels need {name} {needed}, not {row.values[name]}"
    if row.names_opus("kernelName1"):
        if row.integer("doweight_stage1"):
            yield "Opus stage 1 applies no gates, so doweight_stage1 must be 0"
        if row.text("act_type") not in ("", *_OPUS_ACTIVATIONS):
            yield f"Opus stage 1 has Silu, Swiglu and Situv2, but not act_type {row.text('act_type')}"


def _wrong_block(row: Row, plan: OpusPlan) -> Iterator[str]:
    block = row.integer("block_m")
    if block != plan.sort_block_m and "block_m" not in row.unreadable:
        stated = "missing" if block is None else block
        yield f"block_m is {stated}, but {plan.name} needs routes sorted in blocks of {plan.sort_block_m}"


def _objections_of_plans(row: Row) -> Iterator[str]:
    if row.sizes is None:
        return
    tokens, model_dim, inter_dim, experts, top_k = row.sizes
    pad = row.integer("intermediate_pad") or 0
    if first := row.stage1_plan:
        for objection in first.objections(model_dim, inter_dim, pad, experts, tokens, top_k):
            yield f"for {first.name}, {objection}"
    if second := row.stage2_plan:
        for objection in second.objections(model_dim, inter_dim, pad):
            yield f"for {second.name}, {objection}"
