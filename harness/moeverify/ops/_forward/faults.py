"""What may go wrong in a forward product, before its activation or its sum over routes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, partialmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeverify.conventions import with_advice
from moeverify.formats import MX_BLOCK
from moeverify.ops.hypothesis import (
    TILES,
    Hypothesis,
    convention,
    expert_maps,
    inexact,
    misread,
    tails,
    varied,
    with_fields,
    with_operands,
    with_zero_gates_applied,
    without_tail,
)
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.summation import Sums
from moeverify.outcome import Cause
from moeverify.product.narrowing import NARROWINGS, Narrowing, Summation, narrow_summations
from moeverify_references.formats import BF16, FP32

if TYPE_CHECKING:
    from moeverify.ops._forward.problem import ForwardProblem

_MOST_PARTIAL_SUMS = 40
# Where only this much is another expert's.
_CAUSES = {"scale": Cause.WRONG_SCALES, "zero": Cause.WRONG_ZERO_POINTS, "bias": Cause.WRONG_BIAS}


def product_faults(problem: "ForwardProblem[Any]") -> Iterator[Hypothesis]:
    a, w = problem.operand("a"), problem.operand("w")
    yield from misread(problem, w)
    yield from misread(problem, a)
    yield from _short_sums(problem)
    of_experts = [name for name in problem.operands if name not in a.tensors]
    for words, table in expert_maps(problem):
        for name in of_experts:
            taken = with_operands(problem, **{name: problem.operands[name][table]})
            cause = next((_CAUSES[part] for part in _CAUSES if name.endswith(part)), Cause.WRONG_EXPERT)
            yield Hypothesis(cause, f"expert e gets the {name} of expert {words}", taken)
    if not problem.case.doweight:
        gated = inexact(with_fields(problem, doweight=True))
        yield Hypothesis(Cause.OPTION_IGNORED, "the gates are applied though doweight is False", gated)
    if problem.case.bias:
        yield from _bias_faults(problem)
    yield from _lost_bits(problem)


def narrow_before_gating(problem: "ForwardProblem[Any]") -> Iterator[Hypothesis]:
    """For an op whose gate comes last."""

    def accumulated(self: Any, narrowing: Narrowing, routes: Tensor, *rest: Any) -> Estimate:
        gates = self.routes.gates_of(routes)
        inverses = torch.where(gates == 0, 0, 1 / gates)
        ungated = type(problem).accumulated(self, routes, *rest) * Estimate.exactly(inverses)
        slack = 0 if self.case.is_exact else FP32.unit_roundoff
        y = narrowing.of(ungated.widened(slack * ungated.largest)) * Estimate.exactly(gates)
        return y.widened(slack * y.largest)

    for narrowing in NARROWINGS if problem.case.doweight else ():
        words = f"each route is {narrowing.words} before its gate is applied"
        words = with_advice(words, extra_roundings=1) if narrowing.is_rounding_to(problem.fmt) else words
        yield Hypothesis(narrowing.cause, words, varied(problem, accumulated=partialmethod(accumulated, narrowing)))


def _short_sums(problem: "ForwardProblem[Any]") -> Iterator[Hypothesis]:
    a = problem.operand("a")
    depth, step = a.slot.used_width, MX_BLOCK if a.format.is_mx else 1
    lengths = {depth - step: f"without the last block of {step}"} if step > 1 else {}
    for kept, how in (lengths | tails(depth, step)).items():
        words = f"only the first {kept} of {depth} terms are summed, {how}"
        yield without_tail(kept, words, problem.with_tensors(a.cut(kept).tensors))


def _bias_faults(problem: "ForwardProblem[Any]") -> Iterator[Hypothesis]:
    bias = problem.operands["bias"]
    yield Hypothesis(Cause.WRONG_BIAS, "the bias is left out", with_fields(problem, bias=False))
    yield Hypothesis(Cause.WRONG_BIAS, "the bias is added twice", with_operands(problem, bias=2 * bias))
    for narrowing in NARROWINGS:
        narrowed = problem.with_tensors({"bias": narrowing(bias)})
        yield Hypothesis(narrowing.cause, f"the bias is {narrowing.words}", narrowed)
    if problem.case.doweight:
        when = "after" if problem.bias_at == "before_gate" else "before"
        words = f"the bias is added {when} the gate is applied"
        yield convention(with_zero_gates_applied(problem), Cause.WRONG_BIAS, words, bias_at=f"{when}_gate")


def _lost_bits(problem: "ForwardProblem[Any]") -> Iterator[Hypothesis]:
    depth, is_mx = problem.case.slots[0].used_width, all(operand.format.is_mx for operand in problem.inputs[:2])
    # Decoded MX operands are exact in bf16.
    for narrowing in NARROWINGS[1:2] if is_mx else NARROWINGS:
        why = ", whose range is too small" if is_mx else ""
        narrowed = varied(inexact(problem), product=staticmethod(partial(_of_narrowed_operands, narrowing)))
        yield Hypothesis(narrowing.cause, f"the decoded operands are {narrowing.words}{why}", narrowed)
    # On other data the partial sums are not known to the last bit.
    if problem.case.is_exact:
        for size in (size for size in TILES[1:] if size < depth <= size * _MOST_PARTIAL_SUMS):
            for how, summation in list(narrow_summations(-(-depth // size)))[:2]:
                words = f"products are summed {size} at a time, and {how.format(BF16.name)}"
                in_parts = staticmethod(partial(_in_partial_sums, size, summation))
                yield Hypothesis(Cause.NARROW_ACCUMULATION, words, varied(problem, product=in_parts))


def _of_narrowed_operands(narrowing: Narrowing, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
    return Sums.of_product(narrowing(a), narrowing(w), quantum)


def _in_partial_sums(size: int, summation: Summation, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
    factors = zip(a.split(size, -1), w.split(size, -2), strict=True)
    parts = [Estimate.exactly(left @ right) for left, right in factors]
    return replace(Sums.of_product(a, w, quantum), value=summation(parts, BF16).value)
