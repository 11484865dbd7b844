"""Looking a launch up in the tables that `moeverify tune` writes. Free of torch and Triton."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from moeverify_kernels.table_files import DELIMITERS, lines_of, records, text_of
from moeverify_kernels.table_files import TableError as TableError

FORMAT_VERSION = 1
TABLE_VARIABLE = "MOEVERIFY_TUNED"
SIZE_COLUMNS = ("token", "model_dim", "inter_dim", "expert", "topk")

_SHIPPED = Path(__file__).with_name("tables")
_COLUMN_OF_FIELD = {
    "T": "token",
    "E": "expert",
    "top_k": "topk",
    "block_size_m": "block_m",
    "D": "model_dim",
    "I": "inter_dim",
    "N": "model_dim",
    "K": "inter_dim",
}
_NEEDED = ("format_version", "gfx", "cu_num", "kernel_name", *SIZE_COLUMNS, "block_m", "options", "searched", "config")


@dataclass(frozen=True)
class Entry:
    # The kernel, the architecture and the number of compute units.
    owner: tuple[str, str, int]
    # As `key_of` gives them.
    key: Mapping[str, str]
    # The fields whose values the tuner chose, such as a plan.
    searched: tuple[str, ...]
    # As JSON.
    config: str
    # The whole row, by column.
    cells: Mapping[str, str]

    def serves(self, key: Mapping[str, str]) -> bool:
        """Every size must be given. Of the other fields, only those that are given count."""
        has_sizes = all(name in key for name in SIZE_COLUMNS if name in self.key)
        return has_sizes and all(self.key.get(name, value) == value for name, value in key.items())

    @property
    def searched_columns(self) -> set[str]:
        return {_COLUMN_OF_FIELD.get(name, name) for name in self.searched}


def tuned_config(kernel: str, arch: str | None, cu_count: int, fields: Mapping[str, object]) -> Any:
    """The config that won for these fields of a case, such as {"T": 16, "E": 384, ...}, or None."""
    entry = _lookup(os.environ.get(TABLE_VARIABLE), kernel, arch, cu_count, _hashable(fields), False)
    return json.loads(entry.config) if entry else None


def tuned_fields(kernel: str, arch: str | None, cu_count: int, fields: Mapping[str, object]) -> dict[str, str] | None:
    """What the tuner chose for a caller to set before the launch, such as {"plan": ..., "block_size_m": "64"}."""
    entry = _lookup(os.environ.get(TABLE_VARIABLE), kernel, arch, cu_count, _hashable(fields), True)
    return {name: entry.key[_COLUMN_OF_FIELD.get(name, name)] for name in entry.searched} if entry else None


def rounded_tokens(tokens: int) -> int:
    """As aiter looks them up: up to a power of two, but from 32768 on down to one of two levels."""
    if tokens >= 1 << 15:
        return 1 << (17 if tokens >= 1 << 17 else 15)
    return 1 << max(0, tokens - 1).bit_length()


def key_of(fields: Mapping[str, Any]) -> dict[str, str]:
    """A case's fields as a table spells them, under aiter's column names where it has any."""
    return {
        _COLUMN_OF_FIELD.get(name, name): _spelt(rounded_tokens(value) if name == "T" else value)
        for name, value in fields.items()
    }


def read_table(path: Path) -> list[Entry]:
    entries = []
    for line, cells in _rows(path):
        try:
            entries.append(entry_of(cells))
        except ValueError as error:
            raise TableError(f"{path}, line {line}: {error}") from None
    return entries


def entry_of(cells: Mapping[str, str]) -> Entry:
    if (version := _whole(cells, "format_version")) > FORMAT_VERSION:
        raise ValueError(f"the row has format version {version}; this moeverify reads up to {FORMAT_VERSION}")
    if not re.fullmatch(r"gfx[0-9a-f]+|sm_[0-9]+", cells["gfx"].lower()):
        raise ValueError(f"gfx must be an architecture such as gfx950 or sm_90, not {cells['gfx']!r}")
    if not (cells["kernel_name"] and cells["kernel_name"].isprintable()):
        raise ValueError(f"kernel_name must name a kernel, not {cells['kernel_name']!r}")
    try:
        config = json.dumps(json.loads(cells["config"]), sort_keys=True)
    except ValueError:
        raise ValueError(f"config must be JSON, not {cells['config']!r}") from None
    key = {}
    for option in cells["options"].split():
        name, equals, value = option.partition("=")
        if not equals:
            raise ValueError(f"options must be of the form field=value, not {option!r}")
        key[name] = _spelt(value)
    # An op need not have both dimensions.
    sizes = [name for name in (*SIZE_COLUMNS, "block_m") if cells[name] or not name.endswith("_dim")]
    key |= {name: str(_whole(cells, name)) for name in sizes}
    key["token"] = str(rounded_tokens(int(key["token"])))
    owner = (cells["kernel_name"], cells["gfx"].lower(), _whole(cells, "cu_num"))
    entry = Entry(owner, key, tuple(cells["searched"].split()), config, cells)
    if strays := entry.searched_columns - key.keys():
        raise ValueError(f"searched names {min(strays)}, for which the row has no value")
    return entry


def _hashable(fields: Mapping[str, Any]) -> tuple[tuple[str, object], ...]:
    """Tokens are rounded first, so that a server's many batch sizes share a few places in the cache."""
    return tuple({**fields, "T": rounded_tokens(fields["T"])}.items())


@lru_cache(maxsize=1 << 12)
def _lookup(
    own: str | None, kernel: str, arch: str | None, cu_count: int, fields: tuple[tuple[str, object], ...], free: bool
) -> Entry | None:
    """With `free`, the searched fields are the answer. Without, a config holds only under those that it won with."""
    owner, key = (kernel, f"sm_{arch}" if str(arch).isdigit() else arch, cu_count), key_of(dict(fields))
    for entry in (entry for entry in _entries(own) if entry.owner == owner):
        searched = entry.searched_columns
        if free and searched and entry.serves({name: key[name] for name in key.keys() - searched}):
            return entry
        if not free and searched <= key.keys() and entry.serves(key):
            return entry
    return None


@cache
def _entries(own: str | None) -> list[Entry]:
    """The user's table comes before the shipped ones."""
    entries = read_table(Path(own).expanduser()) if own else []
    if own and not entries:
        raise TableError(f"{own}, which {TABLE_VARIABLE} names, has no rows, so no launch would be tuned by it")
    return [*entries, *(entry for path in sorted(_SHIPPED.glob("*.csv")) for entry in read_table(path))]


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = lines_of(text_of(path))
    start = next((index for index, line in enumerate(lines) if "format_version" in _column(line)), None)
    if start is None:
        if any(map(str.strip, lines)):
            problem = "this is no table of `moeverify tune`, which has a column format_version"
            guess = _guess("format_version", re.findall(r"\w+", lines[0]))
            raise TableError(f"{path}, line 1: {problem}{guess}")
        return
    header: list[str] = []
    for line, row in records(path, lines, start, max(DELIMITERS, key=lines[start].count)):
        cells, place = [cell.strip() for cell in row], f"{path}, line {line}"
        if "format_version" in (names := [_column(cell) for cell in cells]):
            header = [name if name in _NEEDED else cell for name, cell in zip(names, cells, strict=True)]
            if faulty := next((name for name in _NEEDED if header.count(name) != 1), None):
                raise TableError(f"{place}: the header must have the column {faulty} once{_guess(faulty, header)}")
        elif any(cells):
            if not header or any(header[len(cells) :]) or any(cells[len(header) :]):
                raise TableError(f"{place}: {len(cells)} cells for {len(header)} columns")
            # The apostrophe keeps a spreadsheet from taking a cell for a formula.
            yield line, {name: cell.removeprefix("'") for name, cell in zip(header, cells, strict=False) if name}


def _guess(column: str, names: list[str]) -> str:
    near = get_close_matches(column, [name for name in names if name not in _NEEDED], 1, cutoff=0.75)
    return f". Did you mean {column!r} by {near[0]!r}?" if near else ""


def _column(text: str) -> str:
    return text.lower().replace(" ", "_").replace("-", "_")


def _whole(cells: Mapping[str, str], column: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,18})([.,]00?)?", cells[column])):
        raise ValueError(f"{column} must be a whole number, not {cells[column]!r}")
    return int(found[1])


def _spelt(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value).lower().removesuffix(".0")
