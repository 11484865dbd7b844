"""The typed rows of an aiter table, tuned or untuned."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moeverify.aiter.columns import COLUMNS, KERNELS, KEY, SIZES, TIMES_AND_RATES, Value, cell_value
from moeverify.aiter.numerals import decimal_marks_in
from moeverify.aiter.reading import TextRow, read_text_rows
from moeverify.aiter.shifts import shifted_columns, text_at
from moeverify.cases.case import Case
from moeverify.cases.domains import Integer, Size
from moeverify.errors import UsageError
from moeverify_kernels.opus_plans import PLANS_BY_NAME, Stage1Plan, Stage2Plan

# What an A8W4 row holds in these columns, where the table has them.
_A8W4 = {
    "dtype": ("torch.bfloat16",),
    "q_dtype_a": ("torch.float8_e4m3fn", "torch.float8_e4m3fnuz"),
    "q_dtype_w": ("torch.float4_e2m1fn_x2",),
    "q_type": ("QuantType.per_1x32",),
    "use_g1u1": (1,),
}
_GFX_BY_CU_COUNT: dict[Value, str] = {256: "gfx950", 80: "gfx942", 304: "gfx942"}
_CASE_FIELDS = {"token": "T", "expert": "E", "topk": "top_k"}


class Sizes(NamedTuple):
    tokens: int
    model_dim: int
    inter_dim: int
    experts: int
    top_k: int


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    # Each of aiter's columns that the table has. None if the cell is empty, unreadable or shifted.
    values: Mapping[str, Value]
    # Why a cell cannot be read, or is not allowed to be empty.
    unreadable: Mapping[str, str]
    # The text that a reader by position finds in each column that a short row has put out of place.
    shifted: Mapping[str, str]
    # The columns that the row ends before, not counting an absent tag.
    lacking: tuple[str, ...]

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.place}: {problem}")

    def integer(self, column: str) -> int | None:
        value = self.values.get(column)
        return value if isinstance(value, int) else None

    def real(self, column: str) -> float | None:
        value = self.values.get(column)
        return value if isinstance(value, float) else None

    def text(self, column: str) -> str:
        value = self.values.get(column)
        return value if isinstance(value, str) else ""

    @property
    def sizes(self) -> Sizes | None:
        found = [size for size in map(self.integer, SIZES) if size is not None]
        return Sizes(*found) if len(found) == len(SIZES) else None

    @property
    def gfx(self) -> str | None:
        """Older tables give only the number of compute units."""
        return self.text("gfx") or _GFX_BY_CU_COUNT.get(self.values.get("cu_num"))

    @property
    def is_a8w4(self) -> bool:
        return all(self.values[name] in allowed for name, allowed in _A8W4.items() if name in self.values)

    @property
    def is_tuned(self) -> bool:
        return any(name in self.values for name in KERNELS)

    @property
    def is_grouped(self) -> bool:
        """Of the grouped kernels' table, which aiter looks up apart from the others."""
        return "max_m" in self.values

    @property
    def serves_any_top_k(self) -> bool:
        """Under expert parallelism, aiter looks a grouped row up with a topk of -1."""
        return self.is_grouped and self.integer("topk") == -1

    @property
    def is_fallback(self) -> bool:
        """aiter never launches such a row."""
        return self.text("_tag") == "flydsl_fallback"

    def names_opus(self, column: str) -> bool:
        return self.text(column).startswith("opus")

    @property
    def stage1_plan(self) -> Stage1Plan | None:
        """None unless kernelName1 is a stage 1 kernel of the Opus catalogue."""
        plan = PLANS_BY_NAME.get(self.text("kernelName1"))
        return plan if isinstance(plan, Stage1Plan) else None

    @property
    def stage2_plan(self) -> Stage2Plan | None:
        """None unless kernelName2 is a stage 2 kernel of the Opus catalogue."""
        plan = PLANS_BY_NAME.get(self.text("kernelName2"))
        return plan if isinstance(plan, Stage2Plan) else None


def read_rows(path: Path) -> list[Row]:
    """A damaged row is returned with its damage. An unreadable, empty or oversized file is a UsageError."""
    text_rows = read_text_rows(path)
    # The errors are no evidence: a spreadsheet may have kept those percentages as text.
    marks = decimal_marks_in(
        {
            text_at(row.cells, place)
            for row in text_rows
            for name, place in row.header.places.items()
            if name in TIMES_AND_RATES
        }
    )
    return [_within_limits(_typed(path, row, marks)) for row in text_rows]


def _typed(path: Path, row: TextRow, decimal_marks: str) -> Row:
    places = row.header.places
    texts = {name: text_at(row.cells, places[name]) for name in COLUMNS if name in places}
    shifted = {name: texts[name] for name in shifted_columns(row, decimal_marks)}
    values: dict[str, Value] = dict.fromkeys(texts)
    unreadable = {}
    for name in (name for name in texts if name not in shifted):
        try:
            values[name] = cell_value(name, texts[name], decimal_marks)
        except ValueError as error:
            unreadable[name] = f"{name} {error}"
        else:
            if values[name] is None and name in KEY:
                unreadable[name] = f"{name} is empty"
    lacking = tuple(name for name, place in places.items() if place >= len(row.cells) and name != "_tag")
    return Row(path, row.line, values, unreadable, shifted, lacking)


def _within_limits(row: Row) -> Row:
    for column in SIZES:
        domain = Case.domains()[_CASE_FIELDS[column]] if column in _CASE_FIELDS else Size()
        assert isinstance(domain, Integer)
        if (row.integer(column) or 0) > domain.most:
            raise row.error(f"{column} is {row.integer(column)}, beyond the limit of {domain.most} for a case")
    return row
