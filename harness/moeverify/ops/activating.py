"""A problem whose result comes from an activation, as in stage 1, and what may go wrong in that step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeverify.conventions import with_advice
from moeverify.formats import format_named
from moeverify.formats.amax_quantizer import quantizer_for
from moeverify.formats.operand import values_dtype
from moeverify.ops.hypothesis import Hypothesis, convention, varied, with_fields
from moeverify.ops.problem import CaseType, Problem
from moeverify.ops.stage1 import ACTIVATION_FIELDS
from moeverify.oracle.activation import FUNCTION_ERROR, activated
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.output import OutputForm
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS, Narrowing
from moeverify_references import Activation
from moeverify_references.activations import ACTIVATIONS, SWIGLU_ALPHA
from moeverify_references.formats import FP32

_LARGEST_EXP_ARGUMENT = math.log(FP32.largest)

# One of an activation's three factors, as a method of it.
Factor = Callable[[Activation, Tensor], Tensor]


class ActivatingProblem(Problem[CaseType]):
    """Its case has `glu` and the ACTIVATION_FIELDS."""

    def activation(self) -> Activation:
        return Activation(*(getattr(self.case, name) for name in ACTIVATION_FIELDS))

    def gate_and_up(self, z: Estimate) -> tuple[Estimate, Estimate]:
        size, width = self.result.shape[-1], self.result.used_width
        if z.value.shape[1] == size:
            return z.columns(slice(width)), Estimate.exactly(torch.ones_like(z.value[:, :width]))
        if self.conventions.gate_and_up == "alternating":
            return z.columns(slice(0, 2 * width, 2)), z.columns(slice(1, 2 * width, 2))
        return z.columns(slice(width)), z.columns(slice(size, size + width))

    def activated(self, z: Estimate) -> Estimate:
        return activated(self.activation(), *self.gate_and_up(z))

    def requantized_form(self, name: str, fp8: torch.dtype, plain: torch.dtype | None) -> OutputForm:
        """A pair in the format of this name or, if `plain` is given, a tensor of that dtype."""
        fmt = format_named(name)
        quantizer = quantizer_for(fmt.name, fp8, self.result.used_width, self.conventions)
        if self.conventions.scales_follow:  # Only the default rule cannot overflow.
            quantizer = quantizer.saturating()
        if fmt.block[1] is None:  # The one block spans the padding too.
            quantizer = replace(quantizer, block=self.result.shape[-1])
        return OutputForm(self.result.axes, self.device, plain, values_dtype(fmt, fp8), scaled_by=quantizer)


def activation_faults(problem: ActivatingProblem[Any]) -> Iterator[Hypothesis]:
    if problem.case.glu:
        yield from gate_and_up_orders(problem)
        yield from _gate_and_up(problem)
    yield from _activations(problem)
    for narrowing in NARROWINGS:
        words = f"the sigmoid, or what stands for it, is {narrowing.words}"
        yield Hypothesis(narrowing.cause, words, _with_narrow_switch(problem, narrowing))


def gate_and_up_orders(problem: Problem[Any]) -> Iterator[Hypothesis]:
    if problem.conventions.gate_and_up == "halves":
        yield convention(
            problem, Cause.GATE_AND_UP, "gate and up rows are taken to alternate", gate_and_up="alternating"
        )
    else:
        yield convention(problem, Cause.GATE_AND_UP, "gate and up rows are taken as halves", gate_and_up="halves")


def _gate_and_up(problem: ActivatingProblem[Any]) -> Iterator[Hypothesis]:
    # Each of these orders is told by the rows that it takes for the two halves.
    problem = replace(problem, conventions=replace(problem.conventions, gate_and_up="halves"))
    size, pad = problem.result.shape[-1], problem.result.padding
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
        yield Hypothesis(Cause.GATE_AND_UP, words, before_activation(problem, reordered))


def _activations(problem: ActivatingProblem[Any]) -> Iterator[Hypothesis]:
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
        if self.name == "gelu_tanh":  # Its switch is the sigmoid of twice tanh's argument.
            argument = math.sqrt(8 / math.pi) * (argument + 0.044715 * argument**3)
        return Activation.switch(self, g).masked_fill(argument > _LARGEST_EXP_ARGUMENT, math.nan)

    words = "the sigmoid, or tanh, is NaN where exp(x) overflows, as exp(x) / (1 + exp(x)) is"
    yield Hypothesis(Cause.SPECIAL_VALUES, words, _with_steps(problem, {"switch": overflowing}))


def other_activations(problem: Problem[Any]) -> Iterator[Hypothesis]:
    case = problem.case
    for name in (name for name in ACTIVATIONS[1:] if name != case.activation):
        is_tanh = (case.activation, name) == ("gelu", "gelu_tanh")
        words = with_advice(
            "gelu is approximated by tanh" if is_tanh else f"it computes {name}", pinned={"activation": name}
        )
        if case.domains()["activation"].allows(name) and (case.glu or name not in ("swiglu", "situv2")):
            yield Hypothesis(Cause.WRONG_ACTIVATION, words, with_fields(problem, activation=name))


def _on_gate(change: Callable[[Tensor], Tensor]) -> dict[str, Factor]:
    return {
        "ramp": lambda self, g: Activation.ramp(self, change(g)),
        "switch": lambda self, g: Activation.switch(self, change(g)),
    }


def _with_steps(problem: ActivatingProblem[Any], steps: dict[str, Factor]) -> ActivatingProblem[Any]:
    activation = type("Activation", (Activation,), steps)(**vars(problem.activation()))
    return varied(problem, activation=lambda self: activation)


def before_activation(
    problem: ActivatingProblem[Any], change: Callable[[Estimate], Estimate]
) -> ActivatingProblem[Any]:
    return varied(problem, activated=lambda self, z: ActivatingProblem.activated(self, change(z)))


def _with_narrow_switch(problem: ActivatingProblem[Any], narrowing: Narrowing) -> ActivatingProblem[Any]:
    def activated(self: ActivatingProblem[Any], z: Estimate) -> Estimate:
        activation, (g, u) = self.activation(), self.gate_and_up(z)
        switch = g.through(activation.switch)
        # Relative, since only a sigmoid that is accurate near zero has roundings that can be foretold.
        switch = narrowing.of(switch.widened(FUNCTION_ERROR * switch.largest))
        h = g.through(activation.ramp) * switch * u.through(activation.up)
        return h.widened(FUNCTION_ERROR * h.largest)

    return varied(problem, activated=activated)
