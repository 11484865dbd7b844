"""What a kernel returned."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeverify.operands.poison import as_bits
from moeverify.outcome import Finding, Status
from moeverify_references.formats import E8M0_NAN, FORMAT_OF_DTYPE, FloatFormat
from moeverify_references.mx import BLOCK


@dataclass(frozen=True)
class Output:
    """Plain values, or MXFP8 elements with their scales."""

    values: Tensor
    scales: Tensor | None = None

    @property
    def format(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[self.values.dtype]

    @property
    def block(self) -> int:
        """How many elements share a scale."""
        assert self.scales is not None
        return self.values.shape[-1] // self.scales.shape[-1]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Output":
        """Apply a change that moves elements without looking at them."""
        values = change(as_bits(self.values)).view(self.values.dtype)
        return Output(values, None if self.scales is None else change(self.scales))

    def part(self, rows: Tensor, columns: slice) -> "Output":
        """Some rows and columns, with all axes but the last counted as one."""

        def of(tensor: Tensor, columns: slice) -> Tensor:
            index = (rows // tensor.shape[1], rows % tensor.shape[1]) if tensor.dim() == 3 else (rows,)
            return as_bits(tensor)[..., columns][index].view(tensor.dtype)

        values = of(self.values, columns)
        if self.scales is None:
            return Output(values)
        first = (columns.start or 0) // self.block
        return Output(values, of(self.scales, slice(first, first + values.shape[1] // self.block)))

    def halved(self) -> "Output":
        if self.scales is None:
            return Output(self.values / 2)
        return Output(self.values, self.scales - ((self.scales > 0) & (self.scales < E8M0_NAN)).byte())

    def has_bits_of(self, other: "Output") -> bool:
        if self.values.dtype != other.values.dtype or not torch.equal(as_bits(self.values), as_bits(other.values)):
            return False
        return self.scales is None or other.scales is None or torch.equal(self.scales, other.scales)


@dataclass(frozen=True)
class OutputForm:
    """`dtype` is for a plain tensor and `mx_dtype` for a pair with scales. None rules that form out."""

    axes: dict[str, int]
    device: torch.device
    dtype: torch.dtype | None
    mx_dtype: torch.dtype | None = None
    block: int = field(default=BLOCK, kw_only=True)
    # Whether a plain tensor comes with all axes but the last counted as one.
    is_matrix: bool = field(default=False, kw_only=True)

    @property
    def rows(self) -> int:
        """With all axes but the last counted as one."""
        return math.prod(list(self.axes.values())[:-1])

    @property
    def width(self) -> int:
        return list(self.axes.values())[-1]

    @property
    def returned_shape(self) -> tuple[int, ...]:
        return (self.rows, self.width) if self.is_matrix else tuple(self.axes.values())

    def place(self, row: int, column: int) -> str:
        *outer, _ = self.axes.values()
        index = (*(divmod(row, outer[1]) if len(outer) == 2 else (row,)), column)
        return ", ".join(f"{axis} {at}" for axis, at in zip(self.axes, index, strict=True))

    def zeros(self) -> Iterator[Output]:
        """In each form that is allowed."""
        shape = tuple(self.axes.values())
        if self.dtype is not None:
            yield Output(torch.zeros(shape, dtype=self.dtype, device=self.device))
        if self.mx_dtype is not None:
            codes = torch.zeros(shape, dtype=torch.uint8, device=self.device)
            yield Output(codes.view(self.mx_dtype), codes[..., :: self.block])

    def read(self, returned: object) -> Output:
        shape = tuple(self.axes.values())
        if self.mx_dtype is not None and isinstance(returned, tuple | list) and len(returned) == 2:
            values = checked_tensor("values", returned[0], shape, [self.mx_dtype], self.device)
            scale_shape = (*shape[:-1], shape[-1] // self.block)
            scales = checked_tensor(
                "scales", returned[1], scale_shape, (torch.uint8, torch.float8_e8m0fnu), self.device
            )
            return Output(values, scales.view(torch.uint8))
        if self.dtype is None:
            raise Finding(Status.MISMATCH, f"returned {type(returned).__name__}, not a pair (values, scales)")
        return Output(checked_tensor("result", returned, self.returned_shape, [self.dtype], self.device).view(shape))


def checked_tensor(
    name: str,
    returned: object,
    shape: tuple[int, ...],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    may_be_longer: bool = False,
) -> Tensor:
    """What a kernel returned, as a plain tensor whose bits are its values. A subclass could answer anything."""
    with torch._C.DisableTorchFunctionSubclass():
        if not isinstance(returned, Tensor):
            problem = f"is {type(returned).__name__}, not a tensor"
        elif returned.layout != torch.strided or returned.is_nested:
            problem = f"is {'nested' if returned.is_nested else returned.layout}, not a dense tensor"
        elif type(returned).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            problem = f"is a {type(returned).__name__}, which does its own arithmetic, not a plain tensor"
        elif returned.shape != shape and not (may_be_longer and returned.dim() == 1 and len(returned) > shape[0]):
            problem = f"has shape {tuple(returned.shape)}, not {shape}"
        elif returned.dtype not in dtypes:
            problem = f"has dtype {returned.dtype}, not {dtypes[0]}"
        elif returned.device != device:
            problem = f"is on {returned.device}, not {device}"
        elif _reach(returned) > returned.untyped_storage().nbytes():
            problem = "reaches past the end of its storage, which may have been freed"
        else:
            return returned.detach().resolve_neg()
    raise Finding(Status.MISMATCH, f"the returned {name} {problem}")


def _reach(tensor: Tensor) -> int:
    """How many bytes of its storage a tensor needs."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size() if tensor.numel() else 0
