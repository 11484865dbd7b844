"""aiter's columns, the value in a cell of each, and how a misspelt column is told from one of the user's own."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial

from moeverify.aiter.numerals import real_number, whole_number
from moeverify.errors import meant_by, squashed

Value = int | float | str | None

SIZES = ("token", "model_dim", "inter_dim", "expert", "topk")
QUANTISATION = ("dtype", "q_dtype_a", "q_dtype_w", "q_type")
# What aiter looks a row up by, besides the device.
KEY = (*SIZES, "act_type", *QUANTISATION, "use_g1u1", "doweight_stage1")
# Only some tables have these, and they then belong to the key.
MORE_KEY = ("gate_mode", "shared_expert_id", "hidden_pad", "intermediate_pad")
# What tells the rows of `moeverify tune` apart, which are each for one op.
OWN_KEY = ("kernel_name", "case_id")
GROUPED_TILING = (
    *("max_m", "tile_m", "tile_n", "tile_k", "tile_m2", "tile_n2", "tile_k2", "m_warp", "n_warp", "m_warp2", "n_warp2"),
    *("num_buffers", "num_buffer_stage2", "split_k1", "split_k2", "grouped_persistent_m", "persistent_workers"),
    *("wave_specialized_tdm", "tdm_as_in_prologue", "cluster_n", "waves_per_tensor_tdm", "next_stage_prefetch"),
)
KERNELS = ("kernelName1", "kernelName2")
# Measurements, on which no launch depends.
ERRORS = ("err1", "err2")
TIMES_AND_RATES = ("us1", "us2", "us", "tflops", "bw")
FIGURES = (*TIMES_AND_RATES, *ERRORS)
LAST_COLUMNS = ("run_1stage", "xbf16", "flat", "tflops", "bw", "_tag")
# In the order of aiter's commonest header.
COLUMNS = (
    *("gfx", "cu_num", *KEY, *MORE_KEY, *GROUPED_TILING, "block_m", "ksplit"),
    *("us1", "kernelName1", "err1", "us2", "kernelName2", "err2", "us", *LAST_COLUMNS, *OWN_KEY),
)
ACTIVATIONS = ("No", "Silu", "Gelu", "Swiglu", "Situv2")

_QUANT_TYPES = ("No", "per_Tensor", "per_Token", "per_1x32", "per_1x128", "per_128x128", "per_256x128", "per_1024x128")
_ABSENT = ("", "null", "none", "nan", "na", "n/a", "#n/a", "-")
_FLAG_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_LOWER_CASE_FAMILIES = ("flydsl_", "cktile_", "grouped_")
_NAME = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)


@lru_cache(maxsize=1 << 12)
def cell_value(column: str, text: str, decimal_marks: str) -> Value:
    """None for an empty cell. The message of a ValueError continues the column's name."""
    if text.lower() in _ABSENT:
        return None
    if column in FIGURES:
        if text.endswith("%") and column not in ERRORS:
            raise ValueError(f"must be a number, not the percentage {text!r}")
        return real_number(text, decimal_marks)
    return _READERS.get(column, whole_number)(text)


def _small_code(text: str, most: int) -> int:
    value = _FLAG_WORDS[text.lower()] if text.lower() in _FLAG_WORDS else whole_number(text)
    if not 0 <= value <= most:
        raise ValueError(f"must be {', '.join(map(str, range(most)))} or {most}, not {text!r}")
    return value


def _member(text: str, owner: str, known: tuple[str, ...] = ()) -> str:
    """`ActivationType.Silu` from `silu`. A member that is not known is kept, in lower case."""
    if not _NAME.fullmatch(text):
        raise ValueError(f"must be a name such as {owner}.{known[-1] if known else 'bfloat16'}, not {text!r}")
    member = text.rpartition(".")[2].lower()
    return f"{owner}.{next((name for name in known if name.lower() == member), member)}"


def _architecture(text: str) -> str | None:
    if text == "0":  # What aiter fills in when it merges a table that lacks the column.
        return None
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm_[0-9]{2,3}", text.lower()):
        raise ValueError(f"must be an architecture such as gfx950, not {text!r}")
    return text.lower()


def _kernel(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][!-~]*", text):
        raise ValueError(f"must be the name of a kernel, not {text!r}")
    # Other families have capitals of their own, which cannot be restored.
    recased = text.lower().startswith(_LOWER_CASE_FAMILIES) and not text.startswith(_LOWER_CASE_FAMILIES)
    return text.lower() if recased or text.lower().startswith("opus") else text


_READERS: dict[str, Callable[[str], Value]] = {
    "gfx": _architecture,
    "act_type": partial(_member, owner="ActivationType", known=ACTIVATIONS),
    **dict.fromkeys(("dtype", "q_dtype_a", "q_dtype_w"), partial(_member, owner="torch")),
    "q_type": partial(_member, owner="QuantType", known=_QUANT_TYPES),
    "gate_mode": partial(_member, owner="GateMode", known=("SEPARATED", "INTERLEAVE")),
    **dict.fromkeys(("use_g1u1", "doweight_stage1", "run_1stage", "xbf16"), partial(_small_code, most=1)),
    "flat": partial(_small_code, most=2),
    **dict.fromkeys(KERNELS, _kernel),
    "_tag": str.lower,
    **dict.fromkeys(OWN_KEY, str),
}


# These decide which cases a row gives, so even a rough likeness to one is reported.
_DECISIVE = (*KEY, *KERNELS, "block_m")
# What a case id calls them.
_FIELD_NAMES = {"activation": "act_type", "doweight": "doweight_stage1", "blocksizem": "block_m"}
# As in `block_m (rows)` or `**act_type**`.
_DECORATION = re.compile(r"(?<=.)[(\[].*|\W")
# With fewer letters, ordinary words lie within so many slips: `flag` of `flat`, or `block_id` of `block_m`.
_LETTERS_FOR_ONE_SLIP = 5
_LETTERS_FOR_TWO_SLIPS = 7


@lru_cache(maxsize=1 << 8)
def misspelling(names: tuple[str, ...]) -> tuple[str, str] | None:
    """(a name in the header, the absent column that it seems to stand for). Known names are in aiter's spelling."""
    absent = _absent(names)
    # Beside only one of aiter's two kernel columns, `kernelName` is the other, and not our own `kernel_name`.
    if "kernel_name" in names and len(lacking := [name for name in KERNELS if name in absent]) == 1:
        return "kernelName", lacking[0]
    distinct = [name for name in absent if len(squashed(name)) >= _LETTERS_FOR_ONE_SLIP or name == "gfx"]
    decisive = [name for name in absent if len(squashed(name)) >= _LETTERS_FOR_TWO_SLIPS and name in _DECISIVE]
    for name in (name for name in names if name not in COLUMNS):
        bare = _DECORATION.sub("", name)
        meant = _FIELD_NAMES.get(squashed(bare)) or meant_by(bare, distinct) or meant_by(bare, decisive, 2)
        if meant in absent:
            return name, meant
    return None


def _absent(names: Collection[str]) -> list[str]:
    """The columns of a special kind of table are not missed in the others."""
    foreign = [name for kind in (GROUPED_TILING, OWN_KEY) if not any(name in names for name in kind) for name in kind]
    return [name for name in COLUMNS if name not in names and name not in foreign]
