"""A winner as a row of the tuned table."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from moeverify.architectures import architecture
from moeverify.cases.case import Case
from moeverify.formats import FORMATS
from moeverify.results.machine import Gpu
from moeverify_kernels.tuned import FORMAT_VERSION, SIZE_COLUMNS, Entry, entry_of, key_of

_BUILT_IN = "moeverify_kernels"
# By the block of the weights' scales.
_QUANT_TYPES: dict[object, str] = {(1, 32): "QuantType.per_1x32"}
_TORCH_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}


def sizes_of(case: Case) -> list[str]:
    return ["T", "E", "top_k", *case.dimensions()]


def key_fields(case: Case) -> dict[str, object]:
    """What a kernel can know of a case: not its routing, its data or its layout."""
    own = [name for name in case.domains() if name not in Case.domains()]
    # Tables that were tuned before a case could choose its format have no such key.
    own = [name for name in own if name != "w_format" or not case.is_default(name)]
    return {name: getattr(case, name) for name in [*sizes_of(case), "block_size_m", *own]}


def table_name(spec: str) -> str:
    """The same from any folder, and never a built-in kernel's unless it is one."""
    location, _, name = spec.rpartition(":")
    is_built_in = not location or location.split(".")[0] == _BUILT_IN
    return name if is_built_in else f"{PurePath(location).name}:{name}"


def entry_for(
    spec: str, gpu: Gpu, case: Case, searched: Sequence[str], config: str | None = None, microseconds: float = 0
) -> Entry:
    key = key_of(key_fields(case))
    sizes = {name: key.pop(name, "") for name in (*SIZE_COLUMNS, "block_m")}
    cells = {
        "format_version": str(FORMAT_VERSION),
        "gfx": gpu.arch,
        "cu_num": str(gpu.compute_units),
        **{name: sizes[name] for name in SIZE_COLUMNS},
        **_aiter_description(case, key, gpu),
        "block_m": sizes["block_m"],
        "us": f"{microseconds:.2f}",
        "kernel_name": table_name(spec),
        "case_id": case.id,
        "options": " ".join(f"{name}={value}" for name, value in key.items()),
        "searched": " ".join(searched),
        "config": config or "null",
    }
    return entry_of(cells)


def are_rivals(entry: Entry, other: Entry) -> bool:
    """Whether only one of them may stand in a table."""
    free = entry.searched_columns | other.searched_columns
    fixed = [name for name in entry.key.keys() & other.key.keys() if name not in free]
    alike = (entry.owner, bool(entry.searched)) == (other.owner, bool(other.searched))
    return alike and all(entry.key[name] == other.key[name] for name in fixed)


def _aiter_description(case: Case, options: Mapping[str, str], gpu: Gpu) -> dict[str, str]:
    """The rest of aiter's key, so that the two kinds of table can be joined. No look-up reads it."""
    dtype = _TORCH_DTYPES.get(options.get("dtype", ""), "torch.bfloat16")
    held = [architecture(gpu.arch).fp8 if FORMATS[name].is_fp8 else FORMATS[name].dtypes[-1] for name in case.formats]
    a_dtype, w_dtype = [f"torch.{name}" for name in held] or (dtype, dtype)
    is_quantized = any(FORMATS[name].scale_dtypes for name in case.formats[1:])
    gates_first = "doweight" in options and (options["doweight"] == "1") == ("activation" in options)
    return {
        "act_type": f"ActivationType.{options.get('activation', 'no').capitalize()}",
        "dtype": dtype,
        "q_dtype_a": a_dtype,
        "q_dtype_w": w_dtype,
        "q_type": _QUANT_TYPES.get(FORMATS[case.formats[1]].block, "") if is_quantized else "QuantType.No",
        "use_g1u1": str(int(case.op in ("stage1", "stage2", "moe"))),
        "doweight_stage1": options.get("doweight_stage1", str(int(gates_first))),
    }
