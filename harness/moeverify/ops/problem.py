"""A case made real: its tensors, and what a kernel must return for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.poison import as_bits
from moeverify.operands.routes import Routes
from moeverify.verdict.expectation import Piece
from moeverify.verdict.judge import Verdict, differing_elements, judge
from moeverify.verdict.output import Output, OutputForm
from moeverify.verdict.summation import Numerics

CaseType = TypeVar("CaseType", bound=Case)
# Gives `Problem.expected`, which the caller may have kept.
Expected = Callable[[], Iterable[Piece]]


@dataclass(frozen=True)
class Baseline:
    """The same work in plain PyTorch, to be timed beside a kernel."""

    description: str
    run: Callable[[], object]


@dataclass(frozen=True, eq=False)
class Problem(ABC, Generic[CaseType]):
    # The operands with a row, or top_k rows, for each token. Zeroing the first makes a token add nothing.
    token_operands: ClassVar[tuple[str, ...]]
    peers_use_cosine: ClassVar[bool] = False

    case: CaseType
    routes: Routes
    operands: dict[str, Tensor]
    # For exact data, a power of two that divides every ungated product, per output column; otherwise 0.
    quantum: Tensor

    @classmethod
    @abstractmethod
    def draw(cls, case: CaseType, draws: Draws, fp8: torch.dtype) -> Self: ...

    @classmethod
    @abstractmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        """The problem that a user's own arguments pose."""

    @abstractmethod
    def output_form(self, parameters: Collection[str]) -> OutputForm:
        """What a kernel with these parameters must return."""

    @abstractmethod
    def expected(self, numerics: Numerics) -> Iterator[Piece]: ...

    @abstractmethod
    def doubled(self) -> Self:
        """The problem whose answer is twice this one's."""

    @abstractmethod
    def baseline(self) -> Baseline: ...

    @property
    def device(self) -> torch.device:
        return self.routes.topk_ids.device

    @property
    def is_empty(self) -> bool:
        """Whether there is no token or, in an op that routes them, no route."""
        return not self.case.T or bool(self.routes.topk_ids.numel() and not self.routes.live.any())

    @property
    def is_random(self) -> bool:
        """The RMS and bias layer needs independent errors and narrow intervals."""
        return self.case.data in ("normal", "positive", "cancel")

    @property
    def uses_gates(self) -> bool:
        """False if a kernel must be told, by None or by ones, that there are none."""
        return True

    @property
    def applies_gates(self) -> bool:
        """Whether the answer depends on them."""
        return self.uses_gates

    @property
    def contributing(self) -> Routes:
        return self.routes.contributing(self.applies_gates)

    def arguments(self) -> dict[str, Any]:
        """All that a kernel may name, apart from the routing."""
        options = {name: getattr(self.case, name) for name in self.case.options()}
        return {**options, **self.operands}

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Verdict:
        return judge(output, form, expected(), self.correlated_elements(numerics) if self.is_random else None)

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Of two outputs that have both passed, how many of the judged elements differ."""
        return differing_elements(first, second, expected())

    def step_at_fault(self, output: Output, numerics: Numerics) -> "tuple[Problem[Any], Output] | None":
        """If a wrong output shows which of several steps went wrong: that step's problem, and its output."""
        return None

    def unread(self) -> dict[str, Tensor]:
        """For some operands, a mask of the elements that the answer must not depend on."""
        return {}

    def correlated_elements(self, numerics: Numerics) -> int:
        """How many output elements may share one rounding error."""
        return 1

    def misweighted_routes(self, output: Output, unit: int) -> Tensor | None:
        """The flat ids of the routes behind the errors in one sum over routes, if they can be told."""
        return None

    def presented_to(self, parameters: Collection[str]) -> Self:
        """A problem with the same answer, in a form that a kernel with these parameters can take."""
        return self

    def of_tokens(self, tokens: Tensor) -> Self:
        """The problem with these tokens, in this order."""
        operands = dict(self.operands)
        for name in self.token_operands:
            rows = operands[name]
            by_token = as_bits(rows).unflatten(0, (self.case.T, len(rows) // max(1, self.case.T)))
            operands[name] = by_token[tokens].flatten(0, 1).view(rows.dtype)
        return replace(self, case=self.case.but(T=len(tokens)), routes=self.routes.of_tokens(tokens), operands=operands)


def draw_problem(case: Case, device: torch.device, fp8: torch.dtype) -> Problem[Any]:
    return problem_type(case.op).draw(case, Draws(case.seed, device), fp8)


def problem_type(op: str) -> type[Problem[Any]]:
    found: type[Problem[Any]] = import_module(f"moeverify.ops.{op}.problem").PROBLEM
    return found
