"""A problem that a user's own tensors pose."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.execution.op_inference import ops_for_tensors
from moeverify.memory import Geometry, as_bits
from moeverify.ops import case_type, op_names
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import varied
from moeverify.ops.problem import Problem, problem_type
from moeverify.routing import FORMS

_ROWS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class Given:
    arguments: Arguments
    problem: Problem[Any]
    geometries: Mapping[str, Geometry]

    @staticmethod
    def of(values: Mapping[str, Any], op: str | None, geometries: Mapping[str, Geometry] | None = None) -> "Given":
        arguments = Arguments(values)
        problem = problem_type(op_of(values, op)).of_arguments(arguments)
        rows = (operand.values for operand in problem.inputs if "token" in operand.slot.axes)
        if problem.case.has_bounds and any(map(_has_equal_rows, rows)):
            problem = varied(problem, is_random=False)
        return Given(arguments, problem, geometries or {})

    def in_place_of(self, derived: dict[str, Any], parameters: Collection[str]) -> dict[str, Any]:
        """The caller's own arguments, and derived ones where this kernel names others."""
        if self.problem.presented_to(parameters) is not self.problem:
            return derived
        own = {name: value for name, value in self.arguments.values.items() if name in parameters}
        # Derived arrays have a block size of their own.
        if not any(form.arguments[0] in own for form in FORMS):
            own.pop("block_size_m", None)
        return {**derived, **own}

    def remarks(self, is_blind: bool) -> Iterator[str]:
        if not self.problem.is_random:
            yield "Some rows are equal, so their roundings are not independent: RMS and bias were not judged."
        if is_blind:
            yield "These tensors cannot tell the answer from zeros."


def op_of(values: Mapping[str, Any], op: str | None) -> str:
    if op is not None:
        return case_type(op).op
    fitting = ops_for_tensors({name: value.dim() for name, value in values.items() if isinstance(value, Tensor)})
    if len(fitting) != 1:
        raise UsageError(f"the arguments do not tell the op; name one of {', '.join(op_names())}")
    return fitting[0]


def _has_equal_rows(operand: Tensor) -> bool:
    """Rows of zeros aside, which add no error."""
    rows = as_bits(operand).flatten(0, -2)
    weights = torch.arange(1, rows.shape[1] + 1, device=rows.device) ** 2 * 0x9E3779B1 % (1 << 31)
    hashes = torch.cat([(part.long() * weights).sum(1) for part in rows.split(_ROWS_AT_ONCE)])
    hashes = hashes[hashes != 0]
    return len(hashes.unique()) < len(hashes)
