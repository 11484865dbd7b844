"""A problem that a user's own tensors pose, and those tensors in the files of a bundle."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moeverify.child.op_inference import ops_for_tensors
from moeverify.conventions import Conventions
from moeverify.errors import UsageError
from moeverify.memory import Geometry, as_bits
from moeverify.ops import case_type, op_names
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import varied
from moeverify.ops.problem import Problem, problem_type
from moeverify.records.bundle import CAPTURED, Bundle
from moeverify.routing import FORMS

_ROWS_AT_ONCE = 1 << 12

_OUTPUT = "returned."
# Whatever memory the original spanned, a replay has to allocate.
_MOST_SPAN = 1 << 38


@dataclass(frozen=True)
class Given:
    arguments: Arguments
    problem: Problem[Any]
    geometries: Mapping[str, Geometry]

    @staticmethod
    def of(values: Mapping[str, Any], op: str | None, geometries: Mapping[str, Geometry] | None = None) -> "Given":
        op, arguments = op_of(values, op), Arguments(values)
        problem = problem_type(op).of_arguments(arguments.with_ids_of_groups(case_type(op).operands[0]))
        rows = (operand.values for operand in problem.inputs if "token" in operand.slot.axes)
        if problem.case.has_bounds and any(map(_has_equal_rows, rows)):
            problem = varied(problem, is_random=False)
        return Given(arguments, problem, geometries or {})

    def under(self, conventions: Conventions) -> Problem[Any]:
        """The problem for a kernel with these conventions. An addend is what `out` held before the call."""
        problem = replace(self.problem, conventions=conventions)
        if conventions.out_holds != "addend":
            return problem
        if self.arguments.get("out") is None:
            raise UsageError('with out_holds="addend", give as `out` a copy of what the buffer held before the call')
        return replace(
            problem, addend=problem.output_form(self.arguments.values).read(self.arguments.get("out")).values
        )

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


@dataclass(frozen=True)
class CapturedCall:
    op: str | None
    arguments: dict[str, Any]
    geometries: dict[str, Geometry]
    # Empty if the call never returned.
    output: list[Tensor]

    def given(self) -> Given:
        return Given.of(self.arguments, self.op, self.geometries)

    def stored(self) -> tuple[dict[str, Any], bytes]:
        """Its part of the manifest, and its tensors."""
        tensors = {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}
        scalars = {name: value for name, value in self.arguments.items() if name not in tensors}
        tensors |= {f"{_OUTPUT}{index}": tensor for index, tensor in enumerate(self.output)}
        described = {
            "op": self.op,
            "scalars": scalars,
            "dtypes": {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()},
            "geometries": {name: asdict(geometry) for name, geometry in self.geometries.items()},
        }
        return described, as_safetensors(tensors)


def read_capture(bundle: Bundle, device: str) -> CapturedCall:
    from safetensors import SafetensorError
    from safetensors.torch import load

    described, stored = bundle.manifest.capture or {}, bundle.read(CAPTURED)
    try:
        tensors = {
            name: t.view(getattr(torch, described["dtypes"][name])).to(device) for name, t in load(stored).items()
        }
        output = [tensors.pop(name) for name in sorted(tensors) if name.startswith(_OUTPUT)]
        geometries = {name: _geometry(tensors[name], **found) for name, found in described["geometries"].items()}
        scalars = {name: tuple(v) if isinstance(v, list) else v for name, v in described["scalars"].items()}
        op = None if described["op"] is None else str(described["op"])
        return CapturedCall(op, {**scalars, **tensors}, geometries, output)
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise bundle.damaged(f"its captured call cannot be read ({error!r})") from None


def as_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    """One-byte floats are stored as bytes, since not every version of the format has every flavour."""
    from safetensors.torch import save

    plain = {
        name: t.view(torch.uint8) if t.is_floating_point() and t.itemsize == 1 else t for name, t in tensors.items()
    }
    return save({name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in plain.items()})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _geometry(tensor: Tensor, strides: list[int], offset: int) -> Geometry:
    span = offset + sum(size * stride for size, stride in zip(tensor.shape, strides, strict=True))
    if not all(isinstance(number, int) and number >= 0 for number in (*strides, offset)) or span > _MOST_SPAN:
        raise ValueError(f"impossible strides {strides}")
    return Geometry(tuple(strides), offset)
