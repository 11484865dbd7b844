"""What a kernel must return, and what it did."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moeverify.formats import MX_BLOCK
from moeverify.formats.amax_quantizer import AmaxQuantizer
from moeverify.formats.mx import SCALE_DTYPES
from moeverify.formats.quantizer import Quantizer
from moeverify.memory import as_bits
from moeverify.outcome import Finding, Status
from moeverify.routing.sorted_rows import SortedRows
from moeverify_references.formats import E8M0_NAN, FORMAT_OF_DTYPE, FloatFormat


@dataclass(frozen=True)
class Output:
    """Plain values, or elements of a byte each with their scales. Those are MXFP8 unless `scaled_by` says otherwise."""

    values: Tensor
    scales: Tensor | None = None
    scaled_by: Quantizer | None = None

    def __post_init__(self) -> None:
        if self.scales is not None and self.scales.shape[-1] != math.ceil(self.values.shape[-1] / self.block):
            raise ValueError(f"its quantiser has a scale for each {self.block} elements, but this output does not")

    @property
    def format(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[self.values.dtype]

    @property
    def quantizer(self) -> Quantizer:
        return self.scaled_by or Quantizer(self.format, None if self.scales is None else MX_BLOCK)

    @property
    def block(self) -> int:
        """How many elements share a scale."""
        return self.quantizer.block or 1

    def map(self, change: Callable[[Tensor], Tensor]) -> "Output":
        """Apply a change that moves elements without looking at them."""
        values = change(as_bits(self.values)).view(self.values.dtype)
        return Output(values, None if self.scales is None else change(self.scales), self.scaled_by)

    def part(self, rows: Tensor, columns: slice) -> "Output":
        """Some rows and columns, with all axes but the last counted as one."""

        def of(tensor: Tensor, columns: slice) -> Tensor:
            index = (rows // tensor.shape[1], rows % tensor.shape[1]) if tensor.dim() == 3 else (rows,)
            return as_bits(tensor)[..., columns][index].view(tensor.dtype)

        values = of(self.values, columns)
        if self.scales is None:
            return Output(values)
        first = (columns.start or 0) // self.block
        blocks = slice(first, first + math.ceil(values.shape[1] / self.block))
        return replace(self, values=values, scales=of(self.scales, blocks))

    def halved(self) -> "Output":
        if self.scales is None:
            return Output(self.values / 2)
        if self.scales.is_floating_point():
            return replace(self, scales=self.scales / 2)
        return replace(self, scales=self.scales - ((self.scales > 0) & (self.scales < E8M0_NAN)).byte())

    def has_bits_of(self, other: "Output") -> bool:
        if self.values.dtype != other.values.dtype or not torch.equal(as_bits(self.values), as_bits(other.values)):
            return False
        return self.scales is None or other.scales is None or torch.equal(as_bits(self.scales), as_bits(other.scales))


@dataclass(frozen=True, kw_only=True)
class Arrays(Output):
    """An output of several tensors, of which `values` is the first."""

    named: dict[str, Tensor]

    @staticmethod
    def of(named: dict[str, Tensor]) -> "Arrays":
        return Arrays(next(iter(named.values())), named=named)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Arrays":
        return Arrays.of({name: change(as_bits(array)).view(array.dtype) for name, array in self.named.items()})

    def halved(self) -> "Arrays":
        """The first alone."""
        return Arrays.of({**self.named, next(iter(self.named)): self.values / 2})

    def has_bits_of(self, other: Output) -> bool:
        return isinstance(other, Arrays) and all(
            torch.equal(as_bits(array), as_bits(other.named[name])) for name, array in self.named.items()
        )


def tensors_of(output: Output) -> list[Tensor]:
    assert isinstance(output, Arrays)
    return list(output.named.values())


@dataclass(frozen=True)
class OutputForm:
    """`dtype` is for a plain tensor and `element_dtype` for a pair with scales. None rules that form out.

    `read` gives an output in logical order, with these axes, however the kernel returns it.
    """

    axes: Mapping[str, int]
    device: torch.device
    dtype: torch.dtype | None
    element_dtype: torch.dtype | None = None
    scaled_by: Quantizer | None = field(default=None, kw_only=True)
    # Whether the kernel returns it with all axes but the last counted as one.
    is_matrix: bool = field(default=False, kw_only=True)
    # If the kernel returns a row for each sorted row instead, those rows.
    order: SortedRows | None = field(default=None, kw_only=True)

    @property
    def rows(self) -> int:
        """With all axes but the last counted as one."""
        return math.prod(list(self.axes.values())[:-1])

    @property
    def width(self) -> int:
        return list(self.axes.values())[-1]

    @property
    def block(self) -> int:
        """How many elements of a pair share a scale."""
        return (self.scaled_by.block if self.scaled_by else None) or MX_BLOCK

    @property
    def returned_shape(self) -> tuple[int, ...]:
        if self.order:
            return *self.order.leading_axes, self.width
        return (self.rows, self.width) if self.is_matrix else tuple(self.axes.values())

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        return (torch.float32,) if isinstance(self.scaled_by, AmaxQuantizer) else SCALE_DTYPES

    def place(self, row: int, column: int) -> str:
        *outer, _ = self.axes.values()
        index = (*(divmod(row, outer[1]) if len(outer) == 2 else (row,)), column)
        return ", ".join(f"{axis} {at}" for axis, at in zip(self.axes, index, strict=True))

    def zeros(self) -> Iterator[Output]:
        """In each form that is allowed."""
        shape = tuple(self.axes.values())
        if self.dtype is not None:
            yield Output(torch.zeros(shape, dtype=self.dtype, device=self.device))
        if self.element_dtype is not None:
            codes = torch.zeros(shape, dtype=torch.uint8, device=self.device)
            yield Output(
                codes.view(self.element_dtype), codes[..., :: self.block].to(self.scale_dtypes[0]), self.scaled_by
            )

    def read(self, returned: object) -> Output:
        shape = tuple(self.axes.values())
        if self.element_dtype is not None and isinstance(returned, tuple | list) and len(returned) == 2:
            values = self.tensor(Array("values", shape, (self.element_dtype,)), returned[0])
            blocks = (*shape[:-1], math.ceil(self.width / self.block))
            scales = self.tensor(Array("scales", blocks, self.scale_dtypes), returned[1])
            return Output(values, scales, self.scaled_by)
        if self.dtype is None:
            raise Finding(Status.MISMATCH, f"returned {type(returned).__name__}, not a pair (values, scales)")
        return Output(self.tensor(Array("result", shape, (self.dtype,)), returned))

    def tensor(self, array: "Array", returned: object) -> Tensor:
        """One of the returned tensors, checked and in logical order."""
        if not (self.order or self.is_matrix):
            return array.read(returned, self.device)
        rows = math.prod(array.shape[:-1])
        tensor = (
            replace(array, shape=(*self.returned_shape[:-1], array.shape[-1]))
            .read(returned, self.device)
            .flatten(0, -2)
        )
        return (self.order.unsort(tensor, rows) if self.order else tensor).view(array.shape)

    def as_returned(self, logical: Tensor) -> Tensor:
        """The inverse of `tensor`. Sorted rows that hold no route get zeros."""
        if self.order:
            return self.order.sort(logical.reshape(self.rows, 1, self.width), 1, 0)
        return logical.reshape(self.rows, self.width) if self.is_matrix else logical


class ScalarsForm(OutputForm):
    """One number for each row. The last axis has a size of 1, and the kernel returns its tensor without it."""

    @property
    def returned_shape(self) -> tuple[int, ...]:
        return super().returned_shape[:-1]

    def tensor(self, array: "Array", returned: object) -> Tensor:
        column = replace(array, shape=self.returned_shape).read(returned, self.device).reshape(-1, 1)
        return (self.order.unsort(column, self.rows) if self.order else column).reshape(array.shape)

    def as_returned(self, logical: Tensor) -> Tensor:
        return super().as_returned(logical)[..., 0]


@dataclass(frozen=True, kw_only=True)
class ArraysForm(OutputForm):
    """A tuple of `arrays`. If `dtype` is not None, the first may also come alone."""

    arrays: Sequence["Array"]

    def zeros(self) -> Iterator[Output]:
        """Only an output that is judged by intervals can be taken for zeros."""
        if self.axes:
            yield Output(torch.zeros(self.arrays[0].shape, dtype=self.arrays[0].dtypes[0], device=self.device))

    def read(self, returned: object) -> Output:
        if not isinstance(returned, tuple | list):
            if self.dtype is not None:
                return super().read(returned)
            found = type(returned).__name__
        elif len(returned) != len(self.arrays):
            found = f"{len(returned)} values"
        else:
            pairs = zip(self.arrays, returned, strict=True)
            return Arrays.of({array.name: self.tensor(array, tensor) for array, tensor in pairs})
        raise Finding(Status.MISMATCH, f"returned {found}, not ({', '.join(array.name for array in self.arrays)})")


@dataclass(frozen=True)
class Array:
    """One tensor that a kernel must return. Any of `dtypes` will do. One as wide as the first is read as that."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    may_be_longer: bool = False

    def read(self, returned: object, device: torch.device) -> Tensor:
        """As a plain tensor whose bits are its values. A subclass could answer anything."""
        with torch._C.DisableTorchFunctionSubclass():
            if not isinstance(returned, Tensor):
                problem = f"is {type(returned).__name__}, not a tensor"
            elif returned.layout != torch.strided or returned.is_nested:
                problem = f"is {'nested' if returned.is_nested else returned.layout}, not a dense tensor"
            elif type(returned).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                problem = f"is a {type(returned).__name__}, which does its own arithmetic, not a plain tensor"
            elif returned.shape != self.shape and not self._is_rightly_longer(returned):
                problem = f"has shape {tuple(returned.shape)}, not {self.shape}"
            elif returned.dtype not in self.dtypes:
                problem = f"has dtype {returned.dtype}, not {self.dtypes[0]}"
            elif returned.device != device:
                problem = f"is on {returned.device}, not {device}"
            elif _reach(returned) > returned.untyped_storage().nbytes():
                problem = "reaches past the end of its storage, which may have been freed"
            else:
                plain = returned.detach().resolve_neg()
                return plain.view(self.dtypes[0]) if plain.itemsize == self.dtypes[0].itemsize else plain
        raise Finding(Status.MISMATCH, f"the returned {self.name} {problem}")

    def _is_rightly_longer(self, returned: Tensor) -> bool:
        return self.may_be_longer and returned.dim() == 1 and len(returned) > self.shape[0]


def _reach(tensor: Tensor) -> int:
    """How many bytes of its storage a tensor needs."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size() if tensor.numel() else 0
