"""What a stage 1 kernel gets, what it may return, and what it may be doing wrong."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.errors import UsageError
from moeverify.ops._stages.draws import StageDraws
from moeverify.ops._stages.problem import StageProblem, given_shapes
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, adjusted, varied, with_fields
from moeverify.ops.stage1 import ACTIVATION_FIELDS, Stage1Case
from moeverify.oracle.activation import FUNCTION_ERROR, activated
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece
from moeverify.oracle.output import OutputForm
from moeverify.oracle.summation import Numerics, Sums, declared_roundings, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS, Narrowing
from moeverify.routing.routes import draw_routes
from moeverify_references import Activation
from moeverify_references.activations import ACTIVATIONS, SWIGLU_ALPHA
from moeverify_references.formats import BF16, E8M0_NAN, FP32

# Even under the least gate, a pre-activation is then 0 or beyond 40, where silu is exact.
SATURATING_EXPONENT = 8
# The output goes with the square of a token's factor, so the last of these reach fp32's least normal values.
_TOKEN_EXPONENTS = (0, 0, 12, 40, -12, -30, -56, -60, -62, -63, -64)
_LARGEST_EXP_ARGUMENT = math.log(FP32.largest)

# One of an activation's three factors, as a method of it.
Factor = Callable[[Activation, Tensor], Tensor]


class Stage1Problem(StageProblem[Stage1Case]):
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
        (tokens, depth), (experts, outputs, _) = given_shapes(arguments, a_axes=2)
        if outputs % 2:
            raise UsageError(f"w has {outputs} rows for each expert, which cannot be halved into gate and up")
        top_k = arguments.top_k()
        return cls.of_sizes(arguments, Stage1Case, T=tokens, E=experts, top_k=top_k, D=depth, I=outputs // 2)

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        """A kernel that does not name `requantize` may return either form."""
        case, told = self.case, "requantize" in parameters
        dtype = None if told and case.requantize else torch.bfloat16
        mx_dtype = None if told and not case.requantize else self.operands["a"].dtype
        return OutputForm(self.result.axes, self.device, dtype, mx_dtype)

    def doubled(self) -> Self:
        is_up = torch.arange(2 * self.case.I, device=self.device) >= self.case.I
        return self.with_outputs_times(1 + is_up)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        # A clamp may turn NaN into its limit, so a token with a NaN scale need only leave the others unharmed.
        judged = self.routes.without((self.operands["a_scale"] == E8M0_NAN).any(1, keepdim=True))
        for routes, products, sums in self.route_products(judged):
            z = self.accumulated(routes, products, sums, numerics)
            z = with_narrow_roundings(z, sums, declared_roundings(sums, numerics), BF16)
            yield Piece(routes, self.activated(z), slice(self.result.used_width))

    def finished(self, routes: Tensor, products: Sums, outputs: slice) -> Sums:
        return self.biased(routes, self.gated(routes, products), outputs)

    def activation(self) -> Activation:
        case = self.case
        return Activation(case.activation, case.swiglu_limit, case.situ_beta, case.situ_linear_beta)

    def gate_and_up(self, z: Estimate) -> tuple[Estimate, Estimate]:
        size, width = self.case.I, self.result.used_width
        return z.columns(slice(width)), z.columns(slice(size, size + width))

    def activated(self, z: Estimate) -> Estimate:
        return activated(self.activation(), *self.gate_and_up(z))

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from super().faults(scene)
        yield from _gate_and_up(self)
        yield from _activations(self)
        if self.case.doweight:
            gates = self.routes.gates_of
            late = adjusted(with_fields(self, doweight=False), lambda rows, h: h * Estimate.exactly(gates(rows)))
            yield Hypothesis(Cause.WRONG_GATES, "the gate is applied after the activation, not before it", late)
        for narrowing in NARROWINGS:
            yield Hypothesis(narrowing.cause, f"the pre-activation is {narrowing.words}", _before(self, narrowing.of))
            words = f"the sigmoid, or what stands for it, is {narrowing.words}"
            yield Hypothesis(narrowing.cause, words, _with_narrow_switch(self, narrowing))


def _gate_and_up(problem: Stage1Problem) -> Iterator[Hypothesis]:
    size, pad = problem.case.I, problem.case.inter_dim_pad
    i = torch.arange(size, device=problem.device)
    tiled = i // 16 * 32 + i % 16
    rows = {
        "the gate and up halves are swapped": (i + size, i),
        "gate and up rows are taken to alternate": (2 * i, 2 * i + 1),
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
    for name in ACTIVATIONS[1:]:
        if name != case.activation:
            yield Hypothesis(Cause.WRONG_ACTIVATION, f"it computes {name}", with_fields(problem, activation=name))
    limit = problem.activation().limit
    steps: dict[str, dict[str, Factor]] = {}
    if case.activation == "gelu":
        steps["gelu is approximated by tanh"] = {"switch": lambda self, g: _tanh_cdf(g.clamp(max=limit))}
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


def _tanh_cdf(x: Tensor) -> Tensor:
    return (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()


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
