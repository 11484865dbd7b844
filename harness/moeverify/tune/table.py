"""The tuned table, which several runs may be updating, and a winner as one of its rows."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import NamedTuple

from filelock import FileLock

from moeverify.architectures import architecture
from moeverify.cases.case import Case
from moeverify.errors import UsageError
from moeverify.formats import format_named
from moeverify.project.files import as_usage_errors
from moeverify.records.machine import Gpu
from moeverify.reports.text import csv_text
from moeverify_kernels.tuned import FORMAT_VERSION, SIZE_COLUMNS, Entry, entry_of, key_of, read_table

_BUILT_IN = "moeverify_kernels"
# By the block of the weights' scales.
_QUANT_TYPES: dict[object, str] = {
    (1, 32): "QuantType.per_1x32",
    (128, 128): "QuantType.per_1x128",
    (1, None): "QuantType.per_Token",
    (None, None): "QuantType.per_Tensor",
}
_TORCH_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}


def sizes_of(case: Case) -> list[str]:
    return ["T", "E", "top_k", *case.dimensions()]


def key_fields(case: Case) -> dict[str, object]:
    """What a kernel can know of a case: not its routing, its data or its layout."""
    own = [name for name in case.domains() if name not in Case.domains()]
    # Tables that were tuned before a case had these fields have no such keys.
    newer = (*case.declared_fields(), "tile_config")
    own = [name for name in own if name not in newer or not case.is_default(name)]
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
    formats, fp8 = list(map(format_named, case.formats)), architecture(gpu.arch).fp8
    held = [fp8 if fp8 in fmt.dtypes else fmt.dtypes[-1] for fmt in formats]
    a_dtype, w_dtype = [f"torch.{name}" for name in held] or (dtype, dtype)
    is_quantized = any(fmt.is_quantized for fmt in formats[1:])
    gates_first = "doweight" in options and (options["doweight"] == "1") == ("activation" in options)
    return {
        "act_type": f"ActivationType.{options.get('activation', 'no').capitalize()}",
        "dtype": dtype,
        "q_dtype_a": a_dtype,
        "q_dtype_w": w_dtype,
        "q_type": _QUANT_TYPES.get(formats[1].block, "") if is_quantized else "QuantType.No",
        "use_g1u1": str(int(case.op in ("stage1", "stage2", "moe"))),
        "doweight_stage1": options.get("doweight_stage1", str(int(gates_first))),
    }


class Replacement(NamedTuple):
    """With no `old` it adds an entry, and with no `new` it removes one."""

    old: Entry | None
    new: Entry | None


class TunedTable:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self) -> list[Entry]:
        """Taking the lock shows now, and not after hours of tuning, whether the table can be written."""
        with self._locked() as path:
            return read_table(path) if path.exists() else []

    def apply(self, replacements: Sequence[Replacement]) -> list[Replacement]:
        """Returns those that were not made, because another run has written that entry since it was read."""
        with self._locked() as path:
            before = read_table(path) if path.exists() else []
            entries, outdated = list(before), []
            for old, new in replacements:
                subject = new or old
                assert subject is not None
                at = next((at for at, entry in enumerate(entries) if are_rivals(entry, subject)), len(entries))
                present = [(entry.key, entry.config) for entry in entries[at : at + 1]]
                if present == ([(old.key, old.config)] if old else []):
                    entries[at : at + 1] = [new] if new else []
                else:
                    outdated.append(Replacement(old, new))
            if entries != before:
                _write(path, csv_text([entry.cells for entry in entries], list((before or entries)[0].cells)))
        return outdated

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        try:
            path = self.path.resolve()  # A link must stay a link.
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")), as_usage_errors():
                yield path
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror or error}") from None


def _write(path: Path, text: str) -> None:
    """In one step, so that a kill or a full disk leaves the old table, and a kernel never reads half of one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
