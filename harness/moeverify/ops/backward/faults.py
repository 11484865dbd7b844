"""What a layer's backward pass may be doing wrong, besides misreading its gates and ids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from moeverify.ops.activating import gate_and_up_orders, other_activations
from moeverify.ops.hypothesis import Hypothesis, adjusted, varied, with_fields, with_operands
from moeverify.oracle.estimate import Estimate
from moeverify.outcome import Cause
from moeverify_references import Activation

if TYPE_CHECKING:
    from moeverify.ops.backward.problem import BackwardProblem


def backward_faults(problem: "BackwardProblem") -> Iterator[Hypothesis]:
    case = problem.case
    yield from gate_and_up_orders(problem)
    yield from other_activations(problem)
    for name in ("activation", "swiglu_limit"):
        if not case.is_default(name):
            unset = with_fields(problem, **{name: getattr(type(case), name)})
            yield Hypothesis(Cause.OPTION_IGNORED, f"{name} has no effect", unset)
    if problem.wanted != "dw1":
        swapped = with_operands(problem, w1=problem.operands["w1"].roll(case.I, 1))
        yield Hypothesis(Cause.GATE_AND_UP, "gate and up are swapped", swapped)
    if problem.wanted == "dgates":
        gated = adjusted(problem, lambda rows, found: found * Estimate.exactly(problem.routes.gates_of(rows)))
        yield Hypothesis(Cause.GATES_TWICE, "it is taken from routes that have been gated already", gated)
    if problem.wanted in ("dx", "dw1"):
        yield from _derivatives(problem)


def _derivatives(problem: "BackwardProblem") -> Iterator[Hypothesis]:
    def unclamped(self: Activation, g: Tensor) -> Tensor:
        return Activation.gate_slope(self, g.clamp(max=self.limit))

    steps: dict[str, dict[str, Any]] = {
        "the activation's derivative is taken to be its sigmoid alone": {
            "gate_slope": lambda self, g: self.switch(g) * (g <= self.limit)
        },
        "the gradient passes through the clamps": {"gate_slope": unclamped, "up_slope": lambda self, u: u * 0 + 1},
    }
    for words, replaced in steps.items():
        kind = type("Activation", (Activation,), replaced)

        def expert_pass(self: "BackwardProblem", *arguments: Any, kind: Any = kind) -> Any:
            usual = type(problem).expert_pass(self, *arguments)
            return replace(usual, activation=kind(**vars(usual.activation)))

        yield Hypothesis(Cause.WRONG_DERIVATIVE, words, varied(problem, expert_pass=expert_pass))
