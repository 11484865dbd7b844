"""A problem whose results are compared exactly, so that it has no bounds."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.memory import Poison, as_bits
from moeverify.ops.problem import CaseType, Expected, Problem
from moeverify.oracle.expectation import Piece
from moeverify.oracle.judge import Judgement
from moeverify.oracle.output import Array, ArraysForm, Output, OutputForm, tensors_of
from moeverify.oracle.summation import Numerics
from moeverify.outcome import Accuracy


@dataclass(frozen=True)
class Differences:
    """Failures are grouped and shrunk by the complaint's first line, which should differ only in its numbers."""

    elements: int
    wrong: int = 0
    complaint: str | None = None


class ExactProblem(Problem[CaseType]):
    @abstractmethod
    def arrays(self) -> Sequence[Array]:
        """What a kernel must return."""

    @abstractmethod
    def compared(self, returned: Sequence[Tensor]) -> Differences: ...

    @abstractmethod
    def reference(self) -> Sequence[Tensor]:
        """In the order of `arrays`."""

    def accepts(self, returned: Sequence[Tensor]) -> bool:
        return self.compared(returned).complaint is None

    def is_unwritten(self, output: Output) -> bool:
        """Whether a wrong output would be right but for the finite poison in it."""
        returned = tensors_of(output)
        mended = [array.clone() for array in returned]
        for array, reference in zip(mended, self.reference(), strict=True):
            bits = as_bits(array)[: len(reference)]
            bits[:] = torch.where(bits == Poison.JUNK.bits(array.dtype), as_bits(reference), bits)
        return self.accepts(mended) and not self.accepts(returned)

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        return ArraysForm({}, self.device, None, arrays=self.arrays())

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Judgement:
        found = self.compared(tensors_of(output))
        return Judgement(Accuracy(found.elements, found.wrong, 0.0, 0.0, 0.0, 0.0), found.complaint, blind=False)

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Both have equalled the reference."""
        return 0

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        op = self.case.op
        raise UsageError(f"this needs bounds, and {op} is compared exactly; check it with `moeverify run --op {op}`")

    def doubled(self) -> Self:
        raise UsageError(f"{self.case.op} is not linear in any operand")
