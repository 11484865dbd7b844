"""What a stage 1 kernel gets, what it may return, and what it may be doing wrong."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.conventions import with_advice
from moeverify.errors import UsageError
from moeverify.formats import format_named
from moeverify.formats.amax_quantizer import quantizer_for
from moeverify.ops._stages.draws import StageDraws
from moeverify.ops._stages.problem import StageProblem
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, convention, varied, with_fields
from moeverify.ops.problem import Problem
from moeverify.ops.stage1 import ACTIVATION_FIELDS, Stage1Case, is_requantizable
from moeverify.oracle.activation import ARITHMETIC_ERROR, FUNCTION_ERROR, activated
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import OutputForm
from moeverify.oracle.summation import Numerics, declared_roundings, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS, Narrowing
from moeverify.routing.routes import draw_routes
from moeverify_references import Activation
from moeverify_references.activations import ACTIVATIONS, SWIGLU_ALPHA
from moeverify_references.formats import E8M0_NAN, FP32

# Even under the least gate, a pre-activation is then 0 or beyond 40, where silu is exact.
SATURATING_EXPONENT = 8
# The output goes with the square of a token's factor, so the last of these reach fp32's least normal values.
_TOKEN_EXPONENTS = (0, 0, 12, 40, -12, -30, -56, -60, -62, -63, -64)
_LARGEST_EXP_ARGUMENT = math.log(FP32.largest)

# One of an activation's three factors, as a method of it.
Factor = Callable[[Activation, Tensor], Tensor]


class Stage1Problem(StageProblem[Stage1Case]):
    own_bias_at = "after_gate"

    @classmethod
    def draw(cls, case: Stage1Case, draws: Draws, fp8: torch.dtype) -> Self:
        routes, plain_silu = draw_routes(case, draws), case.activation == "silu" and not case.swiglu_limit
        operands, quantum = StageDraws(case, routes, draws, fp8).operands(
            sparse_terms=4,
            exact_exponent=SATURATING_EXPONENT if plain_silu else None,
            token_exponents=_TOKEN_EXPONENTS,
            output_exponents=(-1, 0, 1),
        )
        return cls(case, routes, operands, quantum)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        formats, glu = arguments.formats("a", "w"), arguments.get("glu") in (None, True)
        tokens, depth = arguments.shape("a", formats["a_format"], 2)
        experts, outputs, _ = arguments.shape("w", formats["w_format"], 3)
        if glu and outputs % 2:
            raise UsageError(f"w has {outputs} rows for each expert, which cannot be halved into gate and up")
        sizes = {"T": tokens, "E": experts, "top_k": arguments.top_k(), "D": depth, "I": outputs // (1 + glu)}
        return cls.of_sizes(arguments, Stage1Case, **sizes, **formats)

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        """A kernel that does not name `requantize` may return either form."""
        case, told, element = self.case, "requantize" in parameters, self.operands["a"].dtype
        plain = None if told and case.requantize else self.result_dtype
        if not is_requantizable(case.a_format) or (told and not case.requantize):
            return OutputForm(self.result.axes, self.device, plain)
        quantizer = quantizer_for(case.a_format, element, self.result.used_width, self.conventions)
        if self.conventions.scales_follow:  # Only the default rule cannot overflow.
            quantizer = quantizer.saturating()
        if format_named(case.a_format).block[1] is None:  # The one block spans the padding too.
            quantizer = replace(quantizer, block=case.I)
        return OutputForm(self.result.axes, self.device, plain, element, scaled_by=quantizer)

    def doubled(self) -> Self:
        row = torch.arange(2 * self.case.I, device=self.device)
        is_up = row % 2 if self.conventions.gate_and_up == "alternating" else row >= self.case.I
        return self.with_outputs_times(1 + is_up)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        # A clamp may turn NaN into its limit, so a token with a NaN scale need only leave the others unharmed.
        judged, a = self.routes, self.operand("a")
        if a.format.is_mx:
            judged = judged.without((self.operands["a_scale"] == E8M0_NAN).any(1, keepdim=True))
        for routes, products, sums in self.route_products(judged):
            z = self.accumulated(routes, products, sums, numerics)
            z = with_narrow_roundings(z, sums, declared_roundings(sums, numerics), self.fmt)
            h = self.activated(z.maybe_rounded(self.fmt) if self.conventions.rounds_before_activation else z)
            if self._gates_last:
                h = h * Estimate.exactly(self.routes.gates_of(routes))
                h = h if self.case.is_exact else h.widened(ARITHMETIC_ERROR * h.largest)
            yield Piece(routes, h, slice(self.result.used_width))

    def factors(self, routes: Tensor) -> Tensor:
        gates = super().factors(routes)
        return torch.ones_like(gates) if self._gates_last else gates

    @property
    def _gates_last(self) -> bool:
        return self.case.doweight and self.conventions.gate_at == "after_activation"

    def activation(self) -> Activation:
        case = self.case
        return Activation(case.activation, case.swiglu_limit, case.situ_beta, case.situ_linear_beta)

    def gate_and_up(self, z: Estimate) -> tuple[Estimate, Estimate]:
        size, width = self.case.I, self.result.used_width
        if not self.case.glu:
            return z.columns(slice(width)), Estimate.exactly(torch.ones_like(z.value[:, :width]))
        if self.conventions.gate_and_up == "alternating":
            return z.columns(slice(0, 2 * width, 2)), z.columns(slice(1, 2 * width, 2))
        return z.columns(slice(width)), z.columns(slice(size, size + width))

    def activated(self, z: Estimate) -> Estimate:
        return activated(self.activation(), *self.gate_and_up(z))

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from super().faults(scene)
        if self.case.glu:
            yield from gate_and_up_orders(self)
            yield from _gate_and_up(self)
        yield from _activations(self)
        if self.case.doweight:
            yield other_place_of_the_gate(self)
        for narrowing in NARROWINGS:
            words = f"the pre-activation is {narrowing.words}"
            words = with_advice(words, rounds_before_activation=True) if narrowing.is_rounding_to(self.fmt) else words
            yield Hypothesis(narrowing.cause, words, _before(self, narrowing.of))
            words = f"the sigmoid, or what stands for it, is {narrowing.words}"
            yield Hypothesis(narrowing.cause, words, _with_narrow_switch(self, narrowing))


def gate_and_up_orders(problem: Problem[Any]) -> Iterator[Hypothesis]:
    if problem.conventions.gate_and_up == "halves":
        yield convention(
            problem, Cause.GATE_AND_UP, "gate and up rows are taken to alternate", gate_and_up="alternating"
        )
    else:
        yield convention(problem, Cause.GATE_AND_UP, "gate and up rows are taken as halves", gate_and_up="halves")


def other_place_of_the_gate(problem: Problem[Any]) -> Hypothesis:
    when, other = ("after", "before") if problem.conventions.gate_at == "before_activation" else ("before", "after")
    words = f"the gate is applied {when} the activation, not {other} it"
    return convention(problem, Cause.WRONG_GATES, words, gate_at=f"{when}_activation")


def _gate_and_up(problem: Stage1Problem) -> Iterator[Hypothesis]:
    # Each of these orders is told by the rows that it takes for the two halves.
    problem = replace(problem, conventions=replace(problem.conventions, gate_and_up="halves"))
    size, pad = problem.case.I, problem.case.inter_dim_pad
    i = torch.arange(size, device=problem.device)
    tiled = i // 16 * 32 + i % 16
    rows = {
        "the gate and up halves are swapped": (i + size, i),
        "up and gate rows are taken to alternate": (2 * i + 1, 2 * i),
        "gate and up rows are taken to alternate in tiles of 16": (tiled, tiled + 16),
        "the gate rows are used for up as well": (i, i),
        "the up rows are used for the gate as well": (i + size, i + size),
    }
    if pad:
        rows["the up rows are taken to begin at I - inter_dim_pad"] = (i, i + size - pad)
    for words, halves in rows.items():
        reordered = partial(Estimate.columns, columns=torch.cat(halves))
        yield Hypothesis(Cause.GATE_AND_UP, words, _before(problem, reordered))


def _activations(problem: Stage1Problem) -> Iterator[Hypothesis]:
    case = problem.case
    for name in ACTIVATION_FIELDS:
        if not case.is_default(name):
            default = getattr(type(case), name)
            words = f"{name} has no effect: the output is that of its default, {default}"
            yield Hypothesis(Cause.OPTION_IGNORED, words, with_fields(problem, **{name: default}))
    yield from other_activations(problem)
    limit = problem.activation().limit
    steps: dict[str, dict[str, Factor]] = {}
    if case.activation == "gelu":
        steps["gelu is approximated by a sigmoid"] = {"switch": lambda self, g: (SWIGLU_ALPHA * self.ramp(g)).sigmoid()}
    if case.activation == "swiglu":
        steps["swiglu's sigmoid lacks its factor of 1.702"] = {"switch": lambda self, g: self.ramp(g).sigmoid()}
        steps["swiglu's up projection lacks its + 1"] = {"up": lambda self, u: u.clamp(-limit, limit)}
    if limit < math.inf:
        steps["the gate projection is clamped from below too"] = _on_gate(lambda g: g.clamp(min=-limit))
        offset = case.activation == "swiglu"
        steps["the up projection is not clamped from below"] = {"up": lambda self, u: u.clamp(max=limit) + offset}
        steps["the up projection is not clamped"] = {"up": lambda self, u: u + offset}
    for words, replaced in steps.items():
        yield Hypothesis(Cause.WRONG_ACTIVATION, words, _with_steps(problem, replaced))

    def overflowing(self: Activation, g: Tensor) -> Tensor:
        argument = g.clamp(max=limit) * (SWIGLU_ALPHA if self.name == "swiglu" else 1)
        return Activation.switch(self, g).masked_fill(argument > _LARGEST_EXP_ARGUMENT, math.nan)

    words = "the sigmoid is NaN where exp(x) overflows, as exp(x) / (1 + exp(x)) is"
    yield Hypothesis(Cause.SPECIAL_VALUES, words, _with_steps(problem, {"switch": overflowing}))


def other_activations(problem: Problem[Any]) -> Iterator[Hypothesis]:
    case = problem.case
    for name in (name for name in ACTIVATIONS[1:] if name != case.activation):
        is_tanh = (case.activation, name) == ("gelu", "gelu_tanh")
        words = with_advice(
            "gelu is approximated by tanh" if is_tanh else f"it computes {name}", pinned={"activation": name}
        )
        if case.glu or name not in ("swiglu", "situv2"):
            yield Hypothesis(Cause.WRONG_ACTIVATION, words, with_fields(problem, activation=name))


def _on_gate(change: Callable[[Tensor], Tensor]) -> dict[str, Factor]:
    return {
        "ramp": lambda self, g: Activation.ramp(self, change(g)),
        "switch": lambda self, g: Activation.switch(self, change(g)),
    }


def _with_steps(problem: Stage1Problem, steps: dict[str, Factor]) -> Stage1Problem:
    activation = type("Activation", (Activation,), steps)(**vars(problem.activation()))
    return varied(problem, activation=lambda self: activation)


def _before(problem: Stage1Problem, change: Callable[[Estimate], Estimate]) -> Stage1Problem:
    return varied(problem, activated=lambda self, z: Stage1Problem.activated(self, change(z)))


def _with_narrow_switch(problem: Stage1Problem, narrowing: Narrowing) -> Stage1Problem:
    def activated(self: Stage1Problem, z: Estimate) -> Estimate:
        activation, (g, u) = self.activation(), self.gate_and_up(z)
        switch = g.through(activation.switch)
        # Relative, since only a sigmoid that is accurate near zero has roundings that can be foretold.
        switch = narrowing.of(switch.widened(FUNCTION_ERROR * switch.largest))
        h = g.through(activation.ramp) * switch * u.through(activation.up)
        return h.widened(FUNCTION_ERROR * h.largest)

    return varied(problem, activated=activated)


PROBLEM = Stage1Problem
