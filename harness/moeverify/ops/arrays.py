"""An output of several tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moeverify.operands.poison import as_bits
from moeverify.outcome import Finding, Status
from moeverify.verdict.output import Output, OutputForm, checked_tensor


@dataclass(frozen=True, kw_only=True)
class Arrays(Output):
    """`values` is the first of them."""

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
class Array:
    """One tensor that a kernel must return. Any of `dtypes` will do, and it is read as the first."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    may_be_longer: bool = False

    def read(self, returned: object, device: torch.device) -> Tensor:
        tensor = checked_tensor(self.name, returned, self.shape, self.dtypes, device, self.may_be_longer)
        return tensor.view(self.dtypes[0])


@dataclass(frozen=True, kw_only=True)
class ArraysForm(OutputForm):
    """A tuple of `arrays`. If `dtype` is not None, the first may also come alone."""

    arrays: Sequence[Array]

    def zeros(self) -> Iterator[Output]:
        """Only an output that is judged by intervals can be taken for zeros."""
        if self.arrays[0].dtypes == (torch.bfloat16,):
            yield Output(torch.zeros(self.arrays[0].shape, dtype=torch.bfloat16, device=self.device))

    def read(self, returned: object) -> Output:
        if not isinstance(returned, tuple | list):
            if self.dtype is not None:
                return super().read(returned)
            found = type(returned).__name__
        elif len(returned) != len(self.arrays):
            found = f"{len(returned)} values"
        else:
            pairs = zip(self.arrays, returned, strict=True)
            return Arrays.of({array.name: array.read(tensor, self.device) for array, tensor in pairs})
        raise Finding(Status.MISMATCH, f"returned {found}, not ({', '.join(array.name for array in self.arrays)})")
