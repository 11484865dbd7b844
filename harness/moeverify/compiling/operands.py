"""A case's arguments, laid out as in a run. The routing is real, and large operands are blanks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moeverify.architectures import Architecture
from moeverify.cases.case import Case
from moeverify.cases.draws import Draws
from moeverify.compiling.blanks import Blanks, blank
from moeverify.execution.loading import LoadedKernel
from moeverify.execution.staging import Staged, arguments_for
from moeverify.memory import Poison
from moeverify.ops.problem import problem_from
from moeverify.routing.routes import draw_routes

_MOST_DRAWN_ELEMENTS = 1 << 16
_CPU = torch.device("cpu")


def staged_arguments(kernel: LoadedKernel, case: Case, architecture: Architecture) -> tuple[Case, dict[str, Any]]:
    """With the case as the kernel is presented with it."""
    routing = _Recorded(case.seed, _CPU)
    draw_routes(case, routing)
    # A launch is specialised on no value, and the other families of data choose elements by theirs.
    plain, draws = case.near(data="normal", sequence="repeat"), _Sparing(case.seed, _CPU, routing.drawn)
    with Blanks():  # type: ignore[no-untyped-call]
        problem = problem_from(draws, plain, getattr(torch, architecture.fp8))
        arguments = Staged(case, arguments_for(kernel, problem, Poison.JUNK), Poison.JUNK, {}).arguments
        return problem.presented_to(kernel.parameters).case.near(data=case.data, sequence=case.sequence), arguments


@dataclass(frozen=True)
class _Recorded(Draws):
    drawn: set[str] = field(default_factory=set)

    def mapped(self, name: str, shape: Sequence[int], convert: Callable[[Tensor], Tensor]) -> Tensor:
        self.drawn.add(name)
        return super().mapped(name, shape, convert)


@dataclass(frozen=True)
class _Sparing(Draws):
    routing: set[str]

    def mapped(self, name: str, shape: Sequence[int], convert: Callable[[Tensor], Tensor]) -> Tensor:
        if name in self.routing or math.prod(shape) <= _MOST_DRAWN_ELEMENTS:
            return super().mapped(name, shape, convert)
        return blank(shape, convert(torch.zeros(1, dtype=torch.int64)).dtype)
