"""A case made real: its tensors, and what a kernel must return for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from moeverify.cases.case import Case, Role, Slot
from moeverify.cases.draws import Draws
from moeverify.formats.operand import FLOAT_DTYPES, Operand
from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.oracle.expectation import Piece
from moeverify.oracle.judge import Judgement, differing_elements, judge
from moeverify.oracle.output import Output, OutputForm
from moeverify.oracle.summation import Numerics
from moeverify.routing import forms_named
from moeverify.routing.routes import Routes
from moeverify.routing.sorted_rows import Misrouting, read_sorted_rows, rows_type

if TYPE_CHECKING:
    from moeverify.ops.hypothesis import Hypothesis, Scene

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
    """Its tensors are in logical order, and hold no poison. `child.staging` makes a kernel's arguments of them."""

    peers_use_cosine: ClassVar[bool] = False

    case: CaseType
    routes: Routes
    # By the names under which a kernel gets them, so scales have entries of their own.
    operands: dict[str, Tensor]
    # For exact data, a power of two that divides every ungated product, per output column; otherwise 0.
    quantum: Tensor

    # What every op gives.

    @classmethod
    @abstractmethod
    def draw(cls, case: CaseType, draws: Draws, fp8: torch.dtype) -> Self:
        """With the operands in the op's own formats. `draw_problem` then puts them in the case's."""

    @classmethod
    @abstractmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        """The problem that a user's own arguments pose."""

    @abstractmethod
    def expected(self, numerics: Numerics) -> Iterator[Piece]: ...
    @abstractmethod
    def doubled(self) -> Self:
        """The problem whose answer is twice this one's."""

    @abstractmethod
    def baseline(self) -> Baseline: ...

    # What follows from the slots.

    @property
    def device(self) -> torch.device:
        return self.routes.topk_ids.device

    @property
    def is_empty(self) -> bool:
        """Whether there is no token or, in an op that routes them, no route."""
        return not self.case.T or bool(self.routes.topk_ids.numel() and not self.routes.live.any())

    @property
    def contributing(self) -> Routes:
        return self.routes.contributing(self.applies_gates)

    @property
    def inputs(self) -> list[Operand]:
        return [Operand.of(slot, self.operands) for slot in self.case.slots if slot.role is Role.INPUT]

    @property
    def result(self) -> Slot:
        return self.case.slots[-1]

    @property
    def token_operands(self) -> list[str]:
        """The tensors with a row, or top_k rows, for each token. Zeroing the first makes a token add nothing."""
        return [name for operand in self.inputs if "token" in operand.slot.axes for name in operand.tensors]

    def least_work(self) -> tuple[int, int]:
        """The FLOPs, and the bytes of operands and output, without dropped routes and idle experts' weights."""
        cost, live = self.case.cost(), self.routes.live
        if not live.numel():
            return cost.flops, cost.operand_bytes + cost.output_bytes
        shares = {
            "expert": len(self.routes.topk_ids[live].unique()) / self.routes.num_experts,
            "slot": float(live.double().mean()),
            "token": float(live.any(1).double().mean()),
        }
        read = sum(
            tensor.nbytes * next((share for axis, share in shares.items() if axis in operand.slot.axes), 1)
            for operand in self.inputs
            for tensor in operand.tensors.values()
        )
        return round(cost.flops * shares["slot"]), round(read) + cost.output_bytes

    def operand(self, name: str) -> Operand:
        return next(Operand.of(slot, self.operands) for slot in self.case.slots if slot.name == name)

    def by_token(self, name: str) -> Tensor:
        """One of the token operands as [T, 1 or top_k, its width]."""
        tensor = self.operands[name]
        return tensor.reshape(self.case.T, tensor.shape[:-1].numel() // max(1, self.case.T), tensor.shape[-1])

    def unread(self) -> dict[str, Tensor]:
        """For some tensors, a mask of what the answer must not depend on: padding, and the rows of dropped routes."""
        masks: dict[str, Tensor] = {}
        for operand in self.inputs:
            if "slot" in operand.slot.axes:
                dropped = ~self.routes.live.reshape(*operand.values.shape[:-1], 1)
                masks |= dict.fromkeys(operand.tensors, dropped)
            if operand.slot.padding:
                masks |= {name: padded | masks.get(name, False) for name, padded in operand.padding_masks().items()}
        return masks

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        """What a kernel with these parameters must return."""
        form = self.logical_form(parameters)
        for routing in forms_named(parameters):
            if routing.sorts_rows and "token" in form.axes:
                arrays = rows_type(routing).build(self.case, self.routes, parameters)
                return replace(form, order=read_sorted_rows(arrays, self.case, self.routes))
        return form

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        return replace(self, operands={**self.operands, **tensors})

    def of_tokens(self, tokens: Tensor) -> Self:
        """The problem with these tokens, in this order."""
        operands = dict(self.operands)
        for name in self.token_operands:
            tensor, chosen = operands[name], as_bits(self.by_token(name))[tokens]
            operands[name] = chosen.reshape(-1, *tensor.shape[1:]).view(tensor.dtype)
        return replace(self, case=self.case.but(T=len(tokens)), routes=self.routes.of_tokens(tokens), operands=operands)

    # What an op may do otherwise.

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

    def arguments(self) -> dict[str, Any]:
        """All that a kernel may name, apart from the routing."""
        options = {name: getattr(self.case, name) for name in self.case.options()}
        return {**options, **self.operands}

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        """The output's form, for a kernel that does not return sorted rows."""
        slot = self.result
        return OutputForm(slot.axes, self.device, FLOAT_DTYPES[slot.format], is_matrix=slot.is_matrix)

    def presented_to(self, parameters: Collection[str]) -> Self:
        """A problem with the same answer, in a form that a kernel with these parameters can take."""
        return self

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Judgement:
        return judge(output, form, expected(), self.correlated_elements(numerics) if self.is_random else None)

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Of two outputs that have both passed, how many of the judged elements differ."""
        return differing_elements(first, second, expected())

    def correlated_elements(self, numerics: Numerics) -> int:
        """How many output elements may share one rounding error."""
        return 1

    def faults(self, scene: "Scene[Any]") -> Iterator["Hypothesis"]:
        """Those peculiar to the op. The ones on gates, ids, strides, stale inputs and storing come with every op."""
        return iter(())

    def misrouted(self, fault: Misrouting) -> Self | None:
        """The problem that a kernel with this fault solves, or None if the op cannot say or nothing would change."""
        if fault.ungated is not None or len(fault.routes.unique()) < len(fault.routes):
            return None
        ids = torch.full_like(self.routes.topk_ids, -1, memory_format=torch.contiguous_format)
        ids.view(-1)[fault.routes] = fault.experts.to(ids.dtype)
        is_same = torch.equal(ids, self.routes.without(~self.routes.live).topk_ids)
        return None if is_same else replace(self, routes=replace(self.routes, topk_ids=ids))

    def misweighted_routes(self, output: Output, unit: int) -> Tensor | None:
        """The flat ids of the routes behind the errors in one sum over routes, if they can be told."""
        return None

    def step_at_fault(self, output: Output, numerics: Numerics) -> "tuple[Problem[Any], Output] | None":
        """If a wrong output shows which of several steps went wrong: that step's problem, and its output."""
        return None


def draw_problem(case: Case, device: torch.device, fp8: torch.dtype) -> Problem[Any]:
    return problem_from(Draws(case.seed, device), case, fp8)


def problem_from(draws: Draws, case: Case, fp8: torch.dtype) -> Problem[Any]:
    """An op draws the values that it needs, and the case's formats then hold them as nearly as they can."""
    problem, own = problem_type(case.op).draw(case, draws, fp8), case.with_defaults(["w_format"])
    for slot, own_slot in zip(case.slots, own.slots, strict=True):
        if slot.format != own_slot.format:
            drawn = Operand.of(own_slot, problem.operands)
            others = {name: tensor for name, tensor in problem.operands.items() if name not in drawn.tensors}
            encoded = drawn.encoded_as(slot, draws, is_exact=case.is_exact or case.data == "fine")
            problem = replace(problem, operands={**others, **encoded.tensors})
    return problem


def problem_type(op: str) -> type[Problem[Any]]:
    found: type[Problem[Any]] = import_module(f"moeverify.ops.{op}.problem").PROBLEM
    return found
