"""The arguments of a call that a user's own program made."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from moeverify.cases.case import SORT_BLOCKS, Case
from moeverify.cases.domains import Flag, Integer, Real
from moeverify.errors import UsageError
from moeverify.operands.given_routes import routes_of
from moeverify.operands.routes import Routes
from moeverify.operands.sorted_rows import SortedRows

CaseType = TypeVar("CaseType", bound=Case)

_INDEX_DTYPES = (torch.int32, torch.int64, torch.int16)
_GATE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ID_ARRAYS = ("sorted_token_ids", "expert_ids", "sorted_ids", "sorted_expert_ids")


class Arguments:
    """Whatever does not fit the contract's shapes and dtypes is a UsageError. None counts as not given."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {name: v.detach() if isinstance(v, Tensor) else v for name, v in values.items() if v is not None}

    def get(self, name: str) -> Any:
        return self.values.get(name)

    @property
    def has_gates(self) -> bool:
        return "topk_weights" in self.values or "sorted_weights" in self.values

    def tensor(self, name: str, shape: tuple[int | None, ...], *dtypes: torch.dtype) -> Tensor:
        """None in `shape` stands for any size."""
        found = self.get(name)
        if not isinstance(found, Tensor):
            raise UsageError(
                f"{name} is missing" if found is None else f"{name} is {type(found).__name__}, not a tensor"
            )
        if found.dim() != len(shape) or any(
            size not in (None, got) for size, got in zip(shape, found.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise UsageError(f"{name} has shape {list(found.shape)}, not [{wanted}]")
        if found.dtype not in dtypes:
            raise UsageError(f"{name} has dtype {found.dtype}, not {' or '.join(map(str, dtypes))}")
        first, other = next((key, value) for key, value in self.values.items() if isinstance(value, Tensor))
        if found.device != other.device:
            raise UsageError(f"{name} is on {found.device}, but {first} is on {other.device}")
        return found

    def count(self, name: str) -> int:
        if not isinstance(found := self.get(name), int) or found < 1:
            raise UsageError(f"{name} is missing" if found is None else f"{name} must be a positive int, not {found!r}")
        return found

    def top_k(self) -> int:
        for name, dtypes in (("topk_ids", _INDEX_DTYPES), ("topk_weights", _GATE_DTYPES)):
            if name in self.values:
                return max(1, self.tensor(name, (None, None), *dtypes).shape[1])
        return self.count("top_k")

    def case(self, case_type: type[CaseType], **sizes: Any) -> CaseType:
        """The generated case of the same shape and options."""
        for name in ("top_k", "num_experts"):
            if name in self.values and self.count(name) != (size := sizes["E" if name == "num_experts" else name]):
                raise UsageError(f"{name} is {self.get(name)}, but the tensors' shapes give {size}")
        options = {name: self._option(case_type, name) for name in case_type.options() if name in self.values}
        if self.get("block_size_m") in SORT_BLOCKS:
            options["block_size_m"] = self.count("block_size_m")
        return case_type.of(**sizes, **options)

    def sorted_rows(self, case: Case) -> SortedRows | None:
        named = [name for name in _ID_ARRAYS if name in self.values]
        for name in named:
            self.tensor(name, (None,), *_INDEX_DTYPES)
        for name in ("num_tokens_post_padded", "num_valid_ids"):
            if isinstance(total := self.get(name), Tensor) and not total.numel():
                raise UsageError(f"{name} is empty")
        block = self.count("block_size_m") if "block_size_m" in self.values else case.block_size_m
        rows = SortedRows.of(self.values, case.T, case.top_k, block)
        if named and (rows is None or len(named) > 2):
            raise UsageError("give sorted_token_ids with expert_ids, or sorted_ids with sorted_expert_ids")
        return rows

    def routes(self, case: Case) -> Routes:
        """Raises a Finding if the routing is not what any kernel may rely on."""
        ids, gates, sorted_gates = (
            self.tensor(name, shape, *dtypes) if name in self.values else None
            for name, shape, dtypes in (
                ("topk_ids", (case.T, case.top_k), _INDEX_DTYPES),
                ("topk_weights", (case.T, case.top_k), _GATE_DTYPES),
                ("sorted_weights", (None,), _GATE_DTYPES),
            )
        )
        rows = self.sorted_rows(case)
        if ids is None and rows is None:
            raise UsageError("the routing is missing: give topk_ids, or the arrays of a sorted layout")
        if sorted_gates is not None and (rows is None or len(sorted_gates) < min(rows.total, len(rows.routes))):
            raise UsageError("sorted_weights needs sorted_ids, and an entry for each of its rows")
        return routes_of(
            case, ids, gates, rows, sorted_gates, is_told_total=bool(rows and rows.names[2] in self.values)
        )

    def _option(self, case_type: type[Case], name: str) -> Any:
        value, domain = self.values[name], case_type.domains()[name]
        if isinstance(domain, Flag):
            return isinstance(value, Tensor) or bool(value)
        is_whole = isinstance(domain, Integer) or isinstance(getattr(case_type, name), int)
        wanted = (int,) if is_whole else (int, float) if isinstance(domain, Real) else (str,)
        if not isinstance(value, wanted):
            raise UsageError(f"{name} must be {wanted[-1].__name__}, not {type(value).__name__}")
        return wanted[-1](value)
