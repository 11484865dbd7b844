"""A problem whose results are compared exactly, so that it has no bounds."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from moeverify.causes import Cause
from moeverify.errors import UsageError
from moeverify.ops.arrays import Array, ArraysForm, tensors_of
from moeverify.ops.problem import CaseType, Expected, Problem
from moeverify.outcome import Accuracy
from moeverify.verdict.expectation import Piece
from moeverify.verdict.judge import Verdict
from moeverify.verdict.output import Output, OutputForm
from moeverify.verdict.summation import Numerics


@dataclass(frozen=True)
class Compared:
    """Failures are grouped and shrunk by the complaint's first line, which should differ only in its numbers."""

    elements: int
    wrong: int = 0
    complaint: str | None = None


class ExactProblem(Problem[CaseType]):
    token_operands = ()

    @abstractmethod
    def arrays(self) -> Sequence[Array]:
        """What a kernel must return."""

    @abstractmethod
    def compared(self, returned: Sequence[Tensor]) -> Compared: ...

    def causes_of(self, output: Output) -> Iterator[tuple[Cause, str]]:
        """The faults that would give this very output."""
        return iter(())

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        return ArraysForm({}, self.device, None, arrays=self.arrays())

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Verdict:
        found = self.compared(tensors_of(output))
        return Verdict(Accuracy(found.elements, found.wrong, 0.0, 0.0, 0.0, 0.0), found.complaint, blind=False)

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Both have equalled the reference."""
        return 0

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        op = self.case.op
        raise UsageError(f"this needs bounds, and {op} is compared exactly; check it with `moeverify run --op {op}`")

    def doubled(self) -> Self:
        raise UsageError(f"{self.case.op} is not linear in any operand")
