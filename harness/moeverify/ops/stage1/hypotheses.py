"""What a stage 1 kernel in particular may be doing wrong."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.ops._a8w4.hypotheses import stage_hypotheses
from moeverify.ops.hypothesis import Hypothesis, Scene, adjusted, varied, with_fields
from moeverify.ops.narrowing import NARROWINGS, Narrowing
from moeverify.ops.stage1.problem import Stage1Problem
from moeverify.verdict.activation import FUNCTION_ERROR
from moeverify.verdict.estimate import Estimate
from moeverify_references import Activation
from moeverify_references.activations import ACTIVATIONS, SWIGLU_ALPHA
from moeverify_references.formats import FP32

_LARGEST_EXP_ARGUMENT = math.log(FP32.largest)

Step = Callable[[Activation, Tensor], Tensor]


def hypotheses(scene: Scene[Stage1Problem]) -> Iterator[Hypothesis]:
    problem, case = scene.problem, scene.problem.case
    yield from stage_hypotheses(problem, case.D)
    yield from _gate_and_up(problem)
    yield from _activations(problem)
    if case.doweight:
        gates = problem.routes.topk_weights.reshape(-1, 1).double()
        late = adjusted(with_fields(problem, doweight=False), lambda rows, h: h * Estimate.exactly(gates[rows]))
        yield Hypothesis(Cause.WRONG_GATES, "the gate is applied after the activation, not before it", late)
    for narrowing in NARROWINGS:
        yield Hypothesis(narrowing.cause, f"the pre-activation is {narrowing.words}", _before(problem, narrowing.of))
        words = f"the sigmoid, or what stands for it, is {narrowing.words}"
        yield Hypothesis(narrowing.cause, words, _with_narrow_switch(problem, narrowing))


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
        **({"the up rows are taken to begin at I - inter_dim_pad": (i, i + size - pad)} if pad else {}),
    }
    for words, halves in rows.items():
        reordered = partial(Estimate.columns, columns=torch.cat(halves))
        yield Hypothesis(Cause.GATE_AND_UP, words, _before(problem, reordered))


def _activations(problem: Stage1Problem) -> Iterator[Hypothesis]:
    case = problem.case
    for name in ("activation", "swiglu_limit", "situ_beta", "situ_linear_beta"):
        if not case.is_default(name):
            default = getattr(type(case), name)
            words = f"{name} has no effect: the output is that of its default, {default}"
            yield Hypothesis(Cause.OPTION_IGNORED, words, with_fields(problem, **{name: default}))
    for name in ACTIVATIONS[1:]:
        if name != case.activation:
            yield Hypothesis(Cause.WRONG_ACTIVATION, f"it computes {name}", with_fields(problem, activation=name))
    limit = problem.activation().limit
    steps: dict[str, dict[str, Step]] = {}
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


def _on_gate(change: Callable[[Tensor], Tensor]) -> dict[str, Step]:
    return {
        "ramp": lambda self, g: Activation.ramp(self, change(g)),
        "switch": lambda self, g: Activation.switch(self, change(g)),
    }


def _with_steps(problem: Stage1Problem, steps: dict[str, Step]) -> Stage1Problem:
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
