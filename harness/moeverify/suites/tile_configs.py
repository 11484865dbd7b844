"""The cases for a tuned JSON file of vLLM's or SGLang's: both products, under each row's tile config.

The file's name gives the experts, the width between the products, and the formats.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeverify.cases.case import Case
from moeverify.cases.layers import Shapes, require_affordable, some_of
from moeverify.errors import UsageError, unknown
from moeverify.ops.gemm import GemmCase
from moeverify.project.files import text_of

# One file serves every model that matches its name, so it gives neither of these.
_MODEL_DIM, _TOP_K = 2048, 8
# By the name's dtype. Braces stand for the block of the scales.
_FORMATS = {
    "bf16": ("bf16", "bf16"),
    **dict.fromkeys(("fp8_w8a8", "float8"), ("fp8.{}", "fp8.{}")),
    "int8_w8a8": ("int8.{}", "int8.{}"),
    "int8_w8a16": ("bf16", "int8.row"),
    "int4_w4a16": ("bf16", "uint4.1x32"),
    "nvfp4_emulation": ("bf16", "nvfp4"),
}


def read_tile_configs(path: Path) -> Shapes:
    text = text_of(path)
    try:
        table = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(table, dict):
            raise UsageError("it should hold an object, with a tile config for each number of tokens")
        rows = {key: row for key, row in table.items() if key != "triton_version"}
        others = [key for key, row in rows.items() if not _is_tile_config(row)]
        cases = [case for key, row in rows.items() if key not in others for case in _cases_of(path.name, key, row)]
    except (UsageError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    if not cases:
        raise UsageError(f"{path} has no row with BLOCK_SIZE_M for an AMD or NVIDIA GPU")
    remarks = [f"{path} does not give the model's width or top_k, so they are {_MODEL_DIM} and {cases[0].top_k}."]
    if others:
        remarks.append(f"{path}: the rows for other backends were passed over ({some_of(others)}).")
    return Shapes(cases, remarks)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise UsageError("an object has the same key twice")
    return found


def _is_tile_config(row: object) -> bool:
    """Other backends have other keys, and `grf_mode` is for Intel's GPUs."""
    return isinstance(row, dict) and "BLOCK_SIZE_M" in row and "grf_mode" not in row


def _cases_of(name: str, tokens: str, row: dict[str, int]) -> Iterator[Case]:
    sizes = re.search(r"E=(\d{1,9}),N=(\d{1,9})", name)
    if not sizes:
        raise UsageError("its name must give the sizes, as E=8,N=3584,device_name=X.json does")
    for key, value in row.items():
        if not isinstance(value, int):
            raise UsageError(f"in the row {tokens}, {key} must be a whole number, not {value!r}")
    experts, width, (a_format, w_format) = int(sizes[1]), int(sizes[2]), _formats_in(name)
    settings = "+".join(f"{key}:{int(value)}" for key, value in row.items() if key != "BLOCK_SIZE_M")
    shared = {
        "T": GemmCase.domains()["T"].parse("a row's key", tokens),
        "E": experts,
        "top_k": min(experts, _TOP_K),
        "a_format": a_format,
        "w_format": w_format,
        "block_size_m": row["BLOCK_SIZE_M"],
        "tile_config": GemmCase.domains()["tile_config"].parse("tile_config", settings or "none"),
    }
    up = GemmCase.of(**shared, N=2 * width, K=_MODEL_DIM)
    down = up.but(N=_MODEL_DIM, K=width, input_per_route=up.top_k > 1, doweight=True)
    for case in (down,) if name.lower().endswith("_down.json") else (up, down):
        require_affordable(case)
        yield case


def _formats_in(name: str) -> tuple[str, ...]:
    stated = re.search(r"dtype=(\w+?)(,|(_down)?\.)", name)
    block = re.search(r"block_shape=\[(\d{1,9}), ?(\d{1,9})\]", name)
    dtype = stated[1] if stated else "bf16"
    if dtype not in _FORMATS:
        raise unknown("dtype in its name", dtype, _FORMATS)
    whole = "row" if "per_channel_quant=True" in name or dtype == "int8_w8a8" else "tensor"
    blocks = (f"1x{block[2]}", f"{block[1]}x{block[2]}") if block else (whole, whole)
    return tuple(fmt.format(own) for fmt, own in zip(_FORMATS[dtype], blocks, strict=True))
