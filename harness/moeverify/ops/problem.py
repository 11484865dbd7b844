"""A case made real: its tensors, and what a kernel must return for them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from moeverify.architectures import IEEE
from moeverify.cases.case import Case, Role, Slot
from moeverify.cases.draws import Draws
from moeverify.conventions import Conventions
from moeverify.formats import plain_format
from moeverify.formats.operand import FLOAT_DTYPES, Operand
from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.oracle.addend import AddingToOutput, draw_addend
from moeverify.oracle.expectation import Piece, only_rows
from moeverify.oracle.judge import Judgement, differing_elements, judge
from moeverify.oracle.output import Arrays, Output, OutputForm
from moeverify.oracle.statistics import Sampling
from moeverify.oracle.summation import LEAST_PARTIAL_SUM, Numerics
from moeverify.outcome import Accuracy
from moeverify.routing import forms_named
from moeverify.routing.routes import LEAST_EXACT_GATE, Routes
from moeverify.routing.sorted_rows import Misrouting, SortedRows, sorted_rows_for

if TYPE_CHECKING:
    from moeverify.ops.hypothesis import Hypothesis, Scene

# For data=overflow: the answer's limit, how far the gates shrink, and how far an operand can grow and still fit fp16.
_FP16_BINADES, _GATE_BINADES, _MOST_BINADES = 15, 7, 11

CaseType = TypeVar("CaseType", bound=Case)
# Gives `Problem.expected_output`, which the caller may have kept.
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
    # The kernel's, which `under` puts here.
    conventions: Conventions = field(default=Conventions(), kw_only=True)
    # What the caller's `out` holds, in logical order, if the result is added to it.
    addend: Tensor | None = field(default=None, kw_only=True)
    # By operand, each row's place among the sorted rows, if blocks of those share its scales. See `in_sorted_blocks`.
    places: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)

    # What every op gives.

    @classmethod
    @abstractmethod
    def draw(cls, case: CaseType, draws: Draws, fp8: torch.dtype) -> Self: ...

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
        return [self.operand(slot.name) for slot in self.case.slots if slot.role is Role.INPUT]

    @property
    def result(self) -> Slot:
        return self.case.slots[-1]

    @property
    def token_operands(self) -> list[str]:
        """The tensors with a row, or top_k rows, for each token. Zeroing the first makes a token add nothing."""
        return [name for operand in self.inputs if "token" in operand.slot.axes for name in operand.by_row]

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
        slot = next(slot for slot in self.case.slots if slot.name == name)
        return Operand.of(slot, self.operands, self.places.get(name))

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
                masks |= dict.fromkeys(operand.by_row, dropped)
            if "token" in operand.slot.axes and self.case.local_tokens < self.case.T:
                unused = ~self._is_local(operand.slot).reshape(*operand.values.shape[:-1], 1)
                masks |= {name: unused | masks.get(name, False) for name in operand.by_row}
            if operand.slot.padding:
                masks |= {name: padded | masks.get(name, False) for name, padded in operand.padding_masks().items()}
        return masks

    def _is_local(self, slot: Slot) -> Tensor:
        """For each of its rows, whether the token is in use."""
        is_local = torch.arange(self.case.T, device=self.device) < self.case.local_tokens
        return is_local.repeat_interleave(slot.axes.get("slot", 1))

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        """What a kernel with these parameters must return."""
        form = self.logical_form(parameters)
        if "token" in form.axes and any(routing.sorts_result(parameters) for routing in forms_named(parameters)):
            return replace(form, order=sorted_rows_for(parameters, self.case, self.routes))
        return form

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        return replace(self, operands={**self.operands, **tensors})

    def of_tokens(self, tokens: Tensor) -> Self:
        """The problem with these tokens, in this order."""
        operands = dict(self.operands)
        for name in self.token_operands:
            tensor, chosen = operands[name], as_bits(self.by_token(name))[tokens]
            operands[name] = chosen.reshape(-1, *tensor.shape[1:]).view(tensor.dtype)
        addend = self.addend
        if addend is not None and "token" in self.result.axes:
            rows = addend.reshape(self.case.T, addend.numel() // max(1, self.case.T))
            addend = rows[tokens].reshape(-1, *addend.shape[1:])
        case, routes = self.case.but(T=len(tokens)), self.routes.of_tokens(tokens)
        return replace(self, case=case, routes=routes, operands=operands, addend=addend)

    # The kernel's conventions.

    def under(self, conventions: Conventions) -> Self:
        """As a kernel with these conventions is to solve it."""
        problem = replace(self, conventions=conventions)
        if conventions.out_holds != "addend":
            return problem
        draws = Draws(self.case.seed, self.device)
        return replace(problem, addend=draw_addend(draws, tuple(self.result.axes.values()), problem.result_dtype))

    def in_sorted_blocks(self, names: Iterable[str], order: SortedRows) -> Self:
        """With these operands' scales shared by blocks of sorted rows, and not of tokens. Each token has one route."""
        places, draws = order.row_of_route(self.case.routes), Draws(self.case.seed, self.device)
        rescaled = [self.operand(name).with_scales_for(places, order.height, draws) for name in names]
        problem = self.with_tensors({name: tensor for each in rescaled for name, tensor in each.tensors.items()})
        return replace(problem, places={each.slot.name: places for each in rescaled})

    @property
    def result_dtype(self) -> torch.dtype:
        """If the result is a plain tensor."""
        stated = self.case.slots[0].format if self.conventions.out_dtype == "input" else self.conventions.out_dtype
        return FLOAT_DTYPES[plain_format(stated or self.result.format)]

    def expected_output(self, numerics: Numerics) -> Iterator[Piece]:
        """`expected`, as it stands in the output once the kernel has written it."""
        pieces = self.expected(numerics)
        if self.conventions.leaves_unwritten and "token" in self.result.axes:
            is_served = self.routes.live.flatten() if "slot" in self.result.axes else self.routes.live.any(1)
            pieces = only_rows(pieces, is_served)
        if self.case.local_tokens < self.case.T:
            pieces = only_rows(pieces, self._is_local(self.result))
        if self.addend is None:
            return pieces
        terms = max(self.case.routes, *(self.case.top_k * getattr(self.case, name) for name in self.case.dimensions()))
        adding = AddingToOutput(
            terms,
            self.additions_to_output(numerics, terms),
            may_round_first=not self.conventions.rounds_once,
            quantum=self.quantum * LEAST_EXACT_GATE * self.case.is_exact,
        )
        return adding.to(self.addend, pieces)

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
        domains = self.case.domains()
        options = {name: domains[name].as_argument(getattr(self.case, name)) for name in self.case.options()}
        if "num_local_tokens" in options:
            count = torch.full((1,), self.case.local_tokens, dtype=torch.int32, device=self.device)
            options["num_local_tokens"] = count if options["num_local_tokens"] else None
        return {**options, **self.operands}

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        """The output's form, for a kernel that does not return sorted rows."""
        return OutputForm(self.result.axes, self.device, self.result_dtype, is_matrix=self.result.is_matrix)

    def additions_to_output(self, numerics: Numerics, terms: int) -> int:
        """How many parts of a sum of so many terms may be added to the output one by one, if there are several."""
        return math.ceil(terms / LEAST_PARTIAL_SUM) + self.case.top_k if numerics.accumulates_in_output else 0

    def presented_to(self, parameters: Collection[str]) -> Self:
        """A problem with the same answer, in a form that a kernel with these parameters can take."""
        return self

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Judgement:
        if isinstance(output, Arrays):
            return judged_in_turn(self.parts(output, numerics))
        sampling = self.sampling(numerics) if self.is_random else None
        verdict = judge(output, form, expected(), sampling)
        if verdict.blind and sampling:  # On long sums the intervals admit zeros, but the RMS limit may still not.
            zeros = output.map(torch.zeros_like)
            return replace(verdict, blind=not judge(zeros, form, expected(), sampling).complaint)
        return verdict

    def parts(self, output: Arrays, numerics: Numerics) -> Iterator["Part"]:
        """For a result of several tensors, each as the answer to a problem of its own."""
        return iter(())

    def as_part(self, name: str, output: Output, numerics: Numerics) -> "Part":
        expected = partial(self.expected_output, numerics)
        return Part(name, self, output, self.judge(output, self.output_form(()), expected, numerics))

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Of two outputs that have both passed, how many of the judged elements differ."""
        return differing_elements(first, second, expected())

    def sampling(self, numerics: Numerics) -> Sampling:
        """How far the output's elements are independent samples of the kernel's errors."""
        return Sampling()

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

    def terms_of(self, row: int) -> dict[str, Tensor]:
        """For a row of the output that is a plain sum: by what they are counted in, its terms as [count, width]."""
        return {}

    def misweighted_routes(self, output: Output, unit: int) -> Tensor | None:
        """The flat ids of the routes behind the errors in one sum over routes, if they can be told."""
        return None


@dataclass(frozen=True)
class Part:
    name: str
    problem: Problem[Any]
    output: Output
    verdict: Judgement


def judged_in_turn(parts: Iterable[Part]) -> Judgement:
    """The first that is wrong decides."""
    verdicts = []
    for part in parts:
        if complaint := part.verdict.complaint:
            return replace(part.verdict, complaint=f"{part.name} is at fault\n{complaint}")
        verdicts.append(part.verdict)
    accuracy = reduce(Accuracy.worse, (verdict.accuracy for verdict in verdicts))
    return Judgement(accuracy, None, any(each.blind for each in verdicts), all(each.is_zero for each in verdicts))


def draw_problem(case: Case, device: torch.device, fp8: torch.dtype) -> Problem[Any]:
    if case.data == "overflow":
        return replace(_past_fp16(draw_problem(case.but(data="positive"), device, fp8)), case=case)
    return problem_type(case.op).draw(case, Draws(case.seed, device), fp8)


def _past_fp16(problem: Problem[Any]) -> Problem[Any]:
    """With larger operands and smaller gates, so that the answer just fits fp16 and the ungated products do not."""
    pieces = (piece.estimate for piece in problem.expected(Numerics(IEEE, tf32=False)) if piece.estimate)
    largest = max((float(estimate.value.abs().nan_to_num().max()) for estimate in pieces), default=0) or 1.0
    shrinking = _GATE_BINADES * problem.applies_gates
    growth = min(_FP16_BINADES - math.frexp(largest)[1] + shrinking, 2 * _MOST_BINADES)
    for operand, binades in zip(problem.inputs, (growth // 2, growth - growth // 2), strict=False):
        problem = problem.with_tensors(
            operand.times(problem.routes.topk_weights.new_full((1, 1), 2.0**binades)).tensors
        )
    return replace(problem, routes=replace(problem.routes, topk_weights=problem.routes.topk_weights * 2.0**-shrinking))


def problem_type(op: str) -> type[Problem[Any]]:
    found: type[Problem[Any]] = import_module(f"moeverify.ops.{op}.problem").PROBLEM
    return found
