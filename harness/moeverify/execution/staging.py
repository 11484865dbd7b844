"""The arguments that one kernel names for one problem, placed in hostile memory."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moeverify.cases.case import FAR_LAYOUTS, STRIDED_LAYOUTS, Case
from moeverify.cases.hashing import stable_hash
from moeverify.errors import UsageError
from moeverify.execution.loading import LoadedKernel
from moeverify.operands.placement import Geometry, Placed
from moeverify.operands.poison import Poison, as_bits
from moeverify.operands.preshuffling import by_sorted_row, preshuffled
from moeverify.operands.sorted_routes import aligned_arrays, packed_arrays
from moeverify.operands.sorted_rows import SortedRows
from moeverify.ops.problem import Problem
from moeverify.results.kernel_info import ALIGNED_LAYOUT, PACKED_LAYOUT

_MOST_HASHED_BYTES = 1 << 24


def arguments_for(kernel: LoadedKernel, problem: Problem[Any], poison: Poison) -> dict[str, Any]:
    named = kernel.parameters
    problem = problem.presented_to(named)
    case, routes = problem.case, problem.routes
    arguments = {
        "topk_ids": routes.topk_ids,
        "topk_weights": routes.topk_weights,
        "top_k": case.top_k,
        "num_experts": case.E,
        "block_size_m": case.block_size_m,
        **problem.arguments(),
    }
    if not problem.uses_gates and "topk_weights" in named and named["topk_weights"].default is None:
        arguments["topk_weights"] = None
    if named.keys() & ALIGNED_LAYOUT:
        arguments |= aligned_arrays(case, routes, knows_total="num_tokens_post_padded" in named)
    if named.keys() & PACKED_LAYOUT:
        arguments |= packed_arrays(case, routes)
    for name, mask in problem.unread().items():
        if mask.any():
            operand = arguments[name]
            arguments[name] = as_bits(operand).masked_fill(mask, poison.bits(operand.dtype)).view(operand.dtype)
    arguments |= _in_storage_order(arguments, case, kernel, poison)
    return {name: value for name, value in arguments.items() if name in named}


def _in_storage_order(arguments: dict[str, Any], case: Case, kernel: LoadedKernel, poison: Poison) -> dict[str, Tensor]:
    declared = {name: steps for name, steps in kernel.declaration.steps.items() if arguments.get(name) is not None}
    order = SortedRows.of(arguments, case.T, case.top_k, case.block_size_m) if declared or case.by_sorted_row else None
    if order is None and (case.by_sorted_row or any("tiled" in steps for steps in declared.values())):
        raise UsageError("operands by sorted row need a kernel that names the sorted ids and their blocks' experts")
    by_row = {name: by_sorted_row(arguments[name], order, case.top_k, poison) for name in case.by_sorted_row if order}
    return by_row | {name: preshuffled(name, declared[name], arguments, order, case.top_k, poison) for name in declared}


def input_hashes(arguments: dict[str, Any]) -> dict[str, str]:
    """The first 16 digits of the SHA-256 of each tensor's bytes in logical order. Large tensors have none."""
    return {
        name: hashlib.sha256(as_bits(value).cpu().numpy().tobytes()).hexdigest()[:16]
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.nbytes <= _MOST_HASHED_BYTES
    }


class Staged:
    def __init__(self, case: Case, arguments: dict[str, Any], poison: Poison, given: Mapping[str, Geometry]) -> None:
        """A tensor in `given` is laid out as it says, and any other as the case does."""
        self.poison = poison
        self.placed = {
            name: Placed(value, given.get(name) or _layout_of(case, name), _variety(case, name), poison)
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        }
        self.arguments = {**arguments, **{name: placed.tensor for name, placed in self.placed.items()}}

    def refill(self, arguments: dict[str, Any]) -> None:
        """Put the tensors of another problem of the same shape in the same buffers."""
        for name, placed in self.placed.items():
            placed.refill(arguments[name])

    def views(self) -> dict[str, Tensor]:
        tensors = {name: placed.tensor for name, placed in self.placed.items()}
        return {name: view for name, view in tensors.items() if view.storage_offset() or not view.is_contiguous()}

    def damage(self) -> str | None:
        flags = torch.stack([placed.damage() for placed in self.placed.values()]).tolist() if self.placed else []
        for name, (changed, overrun) in zip(self.placed, flags, strict=True):
            if changed:
                return f"changed its input {name}"
            if overrun:
                return f"wrote to the memory round its input {name}"
        return None


def _variety(case: Case, name: str) -> int:
    return (case.operands.index(name) if name in case.operands else stable_hash(name)) % 4


def _layout_of(case: Case, name: str) -> str:
    may_be_strided = (
        case.operands if case.layout in FAR_LAYOUTS else (*case.operands, "bias", "topk_ids", "topk_weights")
    )
    if name != case.strided and (case.strided != "all" or name not in may_be_strided):
        return "contiguous"
    if case.layout == "mixed":
        layouts = ("contiguous", *STRIDED_LAYOUTS)
        return layouts[stable_hash(case.seed, name) % len(layouts)]
    return case.layout
