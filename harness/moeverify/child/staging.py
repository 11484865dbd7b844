"""The arguments that one kernel names for one problem, placed in hostile memory."""

import gc
import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from moeverify.cases.case import FAR_LAYOUTS, STRIDED_LAYOUTS, Case, Role, stable_hash
from moeverify.child.loading import LoadedKernel
from moeverify.conventions import Conventions
from moeverify.errors import UsageError
from moeverify.formats.layouts import preshuffled
from moeverify.memory import Geometry, Placed, Poison, as_bits
from moeverify.ops import op_named
from moeverify.ops.problem import Problem
from moeverify.outcome import Finding, Status
from moeverify.routing import ROUTING, forms_named
from moeverify.routing.routes import in_global_ids, with_stale_ids
from moeverify.routing.sorted_rows import SortedRows, read_sorted_rows, rows_type, sorted_rows_for

_MOST_HASHED_BYTES = 1 << 24


def posed_to(kernel: LoadedKernel, problem: Problem[Any], conventions: Conventions) -> Problem[Any]:
    """A problem that was drawn, as this kernel is to solve it."""
    problem = problem.under(conventions)
    tiled = [name for name in problem.case.tiled_operands if name in by_sorted_row(kernel, problem)]
    order = sorted_rows_for(kernel.parameters, problem.case, problem.routes) if tiled else None
    return problem.in_sorted_blocks(tiled, order) if order else problem


def arguments_for(kernel: LoadedKernel, problem: Problem[Any], poison: Poison) -> dict[str, Any]:
    named = kernel.parameters
    problem = problem.presented_to(named)
    case, routes = problem.case, problem.routes
    unread = {name: mask for name, mask in problem.unread().items() if mask.any()}
    problem = problem.with_tensors({name: poison.over(problem.operands[name], unread[name]) for name in unread})
    arguments = {
        "topk_ids": routes.topk_ids,
        "topk_weights": routes.topk_weights,
        "top_k": case.top_k,
        "num_experts": case.E,
        "block_size_m": case.block_size_m,
        **problem.arguments(),
    }
    if case.local_tokens < case.T:
        arguments["topk_ids"] = with_stale_ids(case, routes)
    if not problem.uses_gates and "topk_weights" in named and named["topk_weights"].default is None:
        arguments["topk_weights"] = None
    if "expert_map" in named and "expert_map" in op_named(case.op).other_arguments:
        arguments["expert_map"] = None
        # A kernel that can do without one is tried so too.
        if (
            named["expert_map"].default is not None
            or case.routing != "uniform"
            or arguments.get("expert_mask") is not None
        ):
            ids, local_ids = in_global_ids(case, routes)
            arguments |= {"topk_ids": ids, "num_experts": len(local_ids), "expert_map": local_ids}
    if kernel.takes_out:
        arguments["out"] = _callers_buffer(problem, named, poison)
    for form in forms_named(named):
        arguments |= rows_type(form).build(case, routes, named)
    if names := by_sorted_row(kernel, problem):
        if (order := read_sorted_rows(arguments, case, routes)) is None:
            raise UsageError("operands by sorted row need a kernel that takes the sorted ids and their blocks' experts")
        has_zeros = any(form.pads_with_zeros(named) for form in forms_named(named))
        arguments |= _sorted_operands(problem, names, order, has_zeros, poison)
    if kernel.declaration.index_dtype == "int64":
        indices = (name for name in ROUTING if getattr(arguments.get(name), "dtype", None) == torch.int32)
        arguments |= {name: arguments[name].long() for name in indices}
    for operand in problem.inputs:
        values, *others = operand.slot.names
        if operand.format.block[0] is None and "token" in operand.slot.axes:  # Its scale keeps the rank of the values.
            arguments[others[0]] = arguments[others[0]].reshape(*[1] * (arguments[values].dim() - 1), -1)
        for name in (name for name in operand.slot.names if name in kernel.declaration.steps):
            arguments[name] = preshuffled(name, arguments[name], kernel.declaration.steps[name], operand.format, poison)
    return {name: value for name, value in arguments.items() if name in named}


def _sorted_operands(
    problem: Problem[Any], names: list[str], order: SortedRows, has_zeros: bool, poison: Poison
) -> dict[str, Tensor]:
    """Padding is poison, unless the kernel cannot tell it from rows. Then it `has_zeros`, under finite scales."""
    tensors, values = {}, [operand.slot.name for operand in problem.inputs]
    for name in names:
        dtype = problem.operands[name].dtype
        tensors[name] = order.sort(problem.by_token(name), problem.case.top_k, poison.bits(dtype))
        if has_zeros:
            as_bits(tensors[name])[order.is_padding] = 0 if name in values else Poison.JUNK.bits(dtype)
    is_read = (order.routes >= 0) | (order.is_padding & has_zeros)
    for operand in (operand for operand in problem.inputs if operand.places is not None):
        _, (name, scales) = operand.tensors.items()
        read = is_read[: order.total].nonzero().flatten() // (operand.format.block[0] or 1)
        tensors[name] = poison.over(scales, ~torch.isin(torch.arange(len(scales), device=read.device), read)[:, None])
    return tensors


def _callers_buffer(problem: Problem[Any], parameters: Collection[str], poison: Poison) -> Tensor:
    form = problem.output_form(parameters)
    if form.dtype is None:
        raise Finding(Status.UNSUPPORTED, "the result of this case is not one plain tensor, so `out` cannot hold it")
    if problem.addend is not None:
        return form.as_returned(problem.addend)
    zeros = torch.zeros(form.returned_shape, dtype=form.dtype, device=problem.device)
    if problem.conventions.out_holds != "zeros":
        as_bits(zeros).fill_(poison.bits(form.dtype))
    return zeros


def by_sorted_row(kernel: LoadedKernel, problem: Problem[Any]) -> list[str]:
    """The operands that have a row for each sorted row, because the routing form, the case or a layout says so."""
    if any(form.sorts_operands(kernel.parameters) for form in forms_named(kernel.parameters)):
        return problem.token_operands
    tiled = [name for name, steps in kernel.declaration.steps.items() if "tiled" in steps]
    declared = [part for name in kernel.declaration.sorted_operands for part in problem.operand(name).by_row]
    return [name for name in problem.token_operands if name in (*problem.case.by_sorted_row, *tiled, *declared)]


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

    def recycle(self, fresh: "Staged") -> None:
        """Take the tensors of `fresh`, each at the address of this one's if the kernel has let that go."""
        self.arguments = {}
        gc.collect()
        for name, placed in fresh.placed.items():
            if not self.placed[name].recycle(placed.tensor):
                self.placed[name] = placed
        self.arguments = {**fresh.arguments, **{name: placed.tensor for name, placed in self.placed.items()}}

    def reset_output(self) -> None:
        """Put back what `out` held before any call."""
        if "out" in self.placed:
            self.placed["out"].restore()

    def views(self) -> dict[str, Tensor]:
        tensors = {name: placed.tensor for name, placed in self.placed.items()}
        return {name: view for name, view in tensors.items() if view.storage_offset() or not view.is_contiguous()}

    def damage(self) -> str | None:
        flags = [placed.damage(is_output=name == "out") for name, placed in self.placed.items()]
        for name, (changed, overrun) in zip(self.placed, torch.stack(flags).tolist() if flags else [], strict=True):
            if changed:
                return "resized or replaced its buffer out" if name == "out" else f"changed its input {name}"
            if overrun:
                return f"wrote to the memory around its {'buffer' if name == 'out' else 'input'} {name}"
        return None


def _variety(case: Case, name: str) -> int:
    return (case.operands.index(name) if name in case.operands else stable_hash(name)) % 4


def _scale_names(case: Case) -> list[str]:
    """With zero points. A global scale is a short vector, which no layout changes."""
    names = (name for slot in case.slots if slot.role is Role.INPUT for name in slot.names[1:])
    return [name for name in names if not name.endswith("_global_scale")]


def _layout_of(case: Case, name: str) -> str:
    may_be_strided = case.operands
    if case.layout not in FAR_LAYOUTS:
        may_be_strided += (*_scale_names(case), "bias", "topk_ids", "topk_weights")
    if name != case.strided and (case.strided != "all" or name not in may_be_strided):
        return "contiguous"
    if case.layout == "mixed":
        layouts = ("contiguous", *STRIDED_LAYOUTS)
        return layouts[stable_hash(case.seed, name) % len(layouts)]
    return case.layout
