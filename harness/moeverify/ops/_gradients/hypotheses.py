"""What a kernel of either gradient may be doing wrong."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from moeverify.causes import Cause
from moeverify.ops._gradients.problem import GradientProblem
from moeverify.ops.hypothesis import Hypothesis, tails, with_fields, with_operands, without_tail
from moeverify.ops.narrowing import NARROWINGS, truncated
from moeverify_references.formats import FloatFormat, round_to

# Beyond this, a hypothesis would cost more than the case itself.
MOST_GATHERED_ELEMENTS = 1 << 27


def gradient_hypotheses(problem: GradientProblem[Any]) -> Iterator[Hypothesis]:
    for name, axis in zip(reversed(problem.case.operands), "KN", strict=True):
        for kept, how in tails(problem.operands[name].shape[-1]).items():
            cut = problem.operands[name].clone()
            cut[..., kept:] = 0
            words = f"nothing is computed from {axis} = {kept} on, {how}"
            yield without_tail(kept, words, with_operands(problem, **{name: cut}))
    for narrowing in NARROWINGS:
        if narrowing.fmt != problem.format:
            operands = {name: narrowing(rows) for name, rows in problem.operands.items()}
            yield Hypothesis(narrowing.cause, f"the operands are {narrowing.words}", with_operands(problem, **operands))
    for name in problem.per_route_operands:
        by_token = with_fields(problem, **{f"{name}_per_route": False})
        yield Hypothesis(Cause.OPTION_IGNORED, f"{name} is indexed by token, though it has a row per route", by_token)


def truncated_gatings(name: str, rows: Tensor, gates: Tensor, fmt: FloatFormat) -> Iterator[tuple[str, Tensor]]:
    """Ways to truncate an operand's gated rows, of which there is one per route: in words, and their results."""
    factors = {
        "": gates,
        ", after the gate is too": truncated(gates, fmt),
        ", with a rounded gate": round_to(gates, fmt),
    }
    for words, factor in factors.items():
        gated = truncated(rows.float() * factor.float().reshape(-1, 1), fmt)
        yield f"the gated {name} is truncated to {fmt.name}{words}", gated
