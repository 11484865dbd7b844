"""The arguments of a call that a user's own program made."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from moeverify.cases.case import SORT_BLOCKS, Case, Role
from moeverify.cases.domains import Boolean, Integer, Real
from moeverify.errors import UsageError
from moeverify.formats import format_named, operand_format
from moeverify.formats.operand import FLOAT_DTYPES, torch_dtypes
from moeverify.product import A8W4
from moeverify.routing import GROUPED, forms_named, names_gates
from moeverify.routing.blocked import BlockedRows
from moeverify.routing.given import COUNTS, ids_of_groups, routes_of
from moeverify.routing.routes import Routes
from moeverify.routing.sorted_rows import read_sorted_rows, rows_type

CaseType = TypeVar("CaseType", bound=Case)

_INDEX_DTYPES = (torch.int32, torch.int64, torch.int16)
_GATE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Arguments:
    """Whatever does not fit the contract's shapes and dtypes is a UsageError. None counts as not given."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {name: v.detach() if isinstance(v, Tensor) else v for name, v in values.items() if v is not None}

    def get(self, name: str) -> Any:
        return self.values.get(name)

    @property
    def has_gates(self) -> bool:
        return names_gates(self.values)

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

    def operands(self, case: Case) -> dict[str, Tensor]:
        """The tensors of the case's input slots. Codes that may come as bytes are read as bytes."""
        found = {}
        for slot in (slot for slot in case.slots if slot.role is Role.INPUT):
            fmt = format_named(slot.format)
            shapes = fmt.shapes(slot.shape, "expert" in slot.axes)
            for name, shape, dtypes in zip(slot.names, shapes, fmt.parts.values(), strict=True):
                tensor = self.tensor(name, shape, *torch_dtypes(dtypes))
                found[name] = tensor.view(torch.uint8) if "uint8" in dtypes else tensor
        given = [name for name in self.values if name.endswith(("_scale", "_zero")) and name not in found]
        if given and found:
            raise UsageError(
                f"{given[0]} is given, but {' with '.join(case.formats)} has none; give a_format and w_format"
            )
        return found

    def formats(self, a: str, w: str, defaults: tuple[str, str] = A8W4) -> dict[str, str]:
        """The fields `a_format` and `w_format`, for operands of these names. A float or a default needs none."""
        found = {}
        for field, name, usual in zip(("a_format", "w_format"), (a, w), defaults, strict=True):
            plain = (key for key, dtype in FLOAT_DTYPES.items() if dtype == getattr(self.get(name), "dtype", None))
            found[field] = self.get(field) or next(plain, usual)
        return found

    def shape(self, name: str, format_name: str, axes: int) -> tuple[int, ...]:
        """The logical shape of an operand."""
        fmt = operand_format(str(format_name))
        *outer, width = self.tensor(name, (None,) * axes, *torch_dtypes(fmt.dtypes)).shape
        return *outer, width * fmt.packing

    def fp8(self) -> torch.dtype:
        if not isinstance(fnuz := self.get("fnuz"), bool | None):
            raise UsageError(f"fnuz must be True or False, not {fnuz!r}")
        return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn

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
        if "num_local_tokens" in self.values:
            raise UsageError("a call with num_local_tokens cannot be judged from its own tensors")
        options = {
            name: self._option(case_type, name)
            for name in case_type.options()
            if name in self.values and name != "tile_config"
        }
        if self.get("block_size_m") in SORT_BLOCKS:
            options["block_size_m"] = self.count("block_size_m")
        return case_type.of(**sizes | options)

    def sorted_rows(self, case: Case) -> BlockedRows | None:
        id_arrays = []
        for form in forms_named(self.values):
            if form is GROUPED and form.sorts_operands(self.values) and form.sorts_result(self.values):
                continue  # `with_ids_of_groups` has read it.
            if not issubclass(kind := rows_type(form), BlockedRows):
                raise UsageError(f"a call with {form.name} cannot be judged from its own tensors")
            id_arrays += [self.tensor(name, (None,), *_INDEX_DTYPES) for name in kind.names[:2] if name in self.values]
            if isinstance(total := self.get(kind.names[2]), Tensor) and not total.numel():
                raise UsageError(f"{kind.names[2]} is empty")
        if "block_size_m" in self.values:
            self.count("block_size_m")
        rows = read_sorted_rows(self.values, case, None)
        if id_arrays and (rows is None or len(id_arrays) > 2):
            raise UsageError("give sorted_token_ids with expert_ids, or sorted_ids with sorted_expert_ids")
        return cast(BlockedRows | None, rows)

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

    def with_ids_of_groups(self, operand: str) -> "Arguments":
        """For grouped rows, with each row of this operand as a token of one route."""
        if forms_named(self.values) != [GROUPED] or not GROUPED.sorts_operands(self.values):
            return self
        arrays = {name: self.tensor(name, (None,), *_INDEX_DTYPES) for name in COUNTS if name in self.values}
        if not arrays or not isinstance(rows := self.get(operand), Tensor):
            raise UsageError(f"grouped rows need {operand}, and one of {', '.join(COUNTS)}")
        ids, experts = ids_of_groups(arrays, len(rows))
        found = {"topk_ids": ids, "num_experts": experts, "top_k": 1}
        if "row_weights" in self.values:
            found["topk_weights"] = self.tensor("row_weights", (len(rows),), *_GATE_DTYPES)[:, None]
        return Arguments({**self.values, **found})

    def with_local_ids(self, experts: int) -> "Arguments":
        """With each global id replaced by the local one, or by -1."""
        if self.get("expert_map") is not None:
            name, table = "expert_map", self.tensor("expert_map", (None,), torch.int32, torch.int64).long()
        elif self.get("expert_mask") is not None:
            held = self.tensor("expert_mask", (None,), torch.int32, torch.int64, torch.bool) != 0
            name, table = "expert_mask", torch.where(held, held.cumsum(0) - 1, -1)
        else:
            return self
        if table[table >= 0].sort().values.tolist() != list(range(experts)):
            raise UsageError(f"{name} holds {int((table >= 0).sum())} experts, but w has {experts}, numbered from 0")
        local = {**self.values, "num_experts": experts}
        if self.get("topk_ids") is not None:
            ids = self.tensor("topk_ids", (None, None), torch.int32, torch.int64).long()
            local["topk_ids"] = torch.where(
                ids < 0, ids, table[ids.clamp(0, len(table) - 1)].masked_fill(ids >= len(table), -1)
            )
        return Arguments(local)

    def _option(self, case_type: type[Case], name: str) -> Any:
        value, domain = self.values[name], case_type.domains()[name]
        if isinstance(domain, Boolean):
            return isinstance(value, Tensor) or bool(value)
        is_whole = isinstance(domain, Integer) or isinstance(getattr(case_type, name), int)
        wanted = (int,) if is_whole else (int, float) if isinstance(domain, Real) else (str,)
        if not isinstance(value, wanted):
            raise UsageError(f"{name} must be {wanted[-1].__name__}, not {type(value).__name__}")
        return wanted[-1](value)
