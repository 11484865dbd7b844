"""What the problems of the two stages share: the product with its gate and bias, and their faults."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.formats import FORMATS, MX_BLOCK
from moeverify.formats.operand import EVERYTHING, torch_dtypes
from moeverify.ops._stages import StageCase
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import (
    TILES,
    Hypothesis,
    Scene,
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
from moeverify.ops.problem import Baseline, Problem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.summation import Numerics, Sums, summed_in_fp32, with_fp8_instructions
from moeverify.outcome import Cause
from moeverify.product.experts import Groups, expert_products, in_bf16, row_index
from moeverify.product.narrowing import NARROWINGS, Summation, narrow_summations
from moeverify.routing.routes import Routes, masked_routing
from moeverify_references.formats import BF16

StageCaseType = TypeVar("StageCaseType", bound=StageCase)

_MOST_PARTIAL_SUMS = 40


def given_shapes(arguments: Arguments, a_axes: int) -> tuple[torch.Size, torch.Size]:
    a = arguments.tensor("a", (None,) * a_axes, *torch_dtypes(FORMATS["mxfp8"].dtypes))
    return a.shape, arguments.tensor("w", (None, None, a.shape[-1] // 2), *torch_dtypes(FORMATS["mxfp4"].dtypes)).shape


class StageProblem(Problem[StageCaseType]):
    @classmethod
    def of_sizes(cls, arguments: Arguments, case_type: type[StageCaseType], **sizes: int) -> Self:
        arguments = arguments.with_local_ids(sizes["E"])
        case = arguments.case(case_type, **sizes)
        if case.doweight and not arguments.has_gates:
            raise UsageError("the gates are missing: give topk_weights or sorted_weights, or doweight=False")
        operands = arguments.operands(case)
        quantum = operands["w"].new_zeros(operands["w"].shape[1], dtype=torch.float64)
        return cls(case, arguments.routes(case), operands, quantum)

    def arguments(self) -> dict[str, Any]:
        arguments = {**super().arguments(), "bias": self.operands.get("bias"), "expert_mask": None}
        return arguments | masked_routing(self.case, self.routes) if self.case.expert_mask else arguments

    @property
    def applies_gates(self) -> bool:
        return bool(self.case.doweight)

    def route_products(self, routes: Routes, outputs: slice = EVERYTHING) -> Iterator[tuple[Tensor, Sums, Sums]]:
        """Batches of (flat route ids, the sums of their products, and those with the gate and the bias)."""
        multiply = partial(self.product, self.quantum[outputs])
        for some, products in expert_products(self.operand("a"), self.operand("w"), routes, multiply, outputs):
            finished = self.finished(some, products, outputs)
            if not self.case.is_exact:  # Fine data has exact products, but not so its gates and bias.
                finished = replace(finished, quantum=torch.zeros_like(finished.quantum))
            yield some, products, finished

    def product(self, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
        return Sums.of_product(a, w, quantum)

    @abstractmethod
    def finished(self, routes: Tensor, products: Sums, outputs: slice) -> Sums:
        """The products with the gate and the bias, in this stage's order."""

    def gated(self, routes: Tensor, sums: Sums) -> Sums:
        return sums.times(self.routes.gates_of(routes)) if self.case.doweight else sums

    def biased(self, routes: Tensor, sums: Sums, outputs: slice) -> Sums:
        if not self.case.bias:
            return sums
        bias = self.operands["bias"][:, outputs][self.routes.topk_ids.flatten()[routes]]
        return sums.plus(bias.double(), self.quantum[outputs])

    def accumulated(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        """`finished` is `products` with the gate and the bias, neither of which enters an FP8 instruction."""
        estimate = summed_in_fp32(finished, numerics.accumulator, terms_are_adjacent=True)
        return with_fp8_instructions(estimate, self.gated(routes, products), numerics.for_formats(self.case.formats))

    def with_outputs_times(self, factors: Tensor) -> Self:
        """Each output's weights and bias times its power of two."""
        bias = {"bias": self.operands["bias"] * factors} if self.case.bias else {}
        return self.with_tensors({**self.operand("w").times(factors[:, None]).tensors, **bias})

    def baseline(self) -> Baseline:
        a, groups = self.operand("a"), Groups.of(self.routes)
        activations, weights = in_bf16(a)[row_index(a.slot, groups.routes, self.case.top_k)], in_bf16(self.operand("w"))
        return Baseline(
            "bf16 _grouped_mm alone, on operands dequantised and gathered beforehand",
            lambda: groups.multiply(activations, weights.transpose(1, 2)),
        )

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        a, w = self.operand("a"), self.operand("w")
        depth = a.slot.used_width
        yield from misread(self, w)
        yield from misread(self, a)
        for kept, how in {depth - MX_BLOCK: f"without the last block of {MX_BLOCK}", **tails(depth, MX_BLOCK)}.items():
            words = f"only the first {kept} of {depth} terms are summed, {how}"
            yield without_tail(kept, words, self.with_tensors(a.cut(kept).tensors))
        of_experts = [name for name in self.operands if name not in self.token_operands]
        for words, table in expert_maps(self):
            for name in of_experts:
                taken = with_operands(self, **{name: self.operands[name][table]})
                yield Hypothesis(Cause.WRONG_EXPERT, f"expert e gets the {name} of expert {words}", taken)
        if not self.case.doweight:
            gated = inexact(with_fields(self, doweight=True))
            yield Hypothesis(Cause.OPTION_IGNORED, "the gates are applied though doweight is False", gated)
        if self.case.bias:
            yield from _bias_faults(self)
        yield from _lost_bits(self, depth)


def _bias_faults(problem: StageProblem[Any]) -> Iterator[Hypothesis]:
    bias = problem.operands["bias"]
    yield Hypothesis(Cause.WRONG_BIAS, "the bias is left out", with_fields(problem, bias=False))
    yield Hypothesis(Cause.WRONG_BIAS, "the bias is added twice", with_operands(problem, bias=2 * bias))
    for narrowing in NARROWINGS:
        narrowed = problem.with_tensors({"bias": narrowing(bias)})
        yield Hypothesis(narrowing.cause, f"the bias is {narrowing.words}", narrowed)
    if problem.case.doweight:
        orders = {
            "before": lambda self, routes, sums, columns: self.gated(routes, self.biased(routes, sums, columns)),
            "after": lambda self, routes, sums, columns: self.biased(routes, self.gated(routes, sums), columns),
        }
        for when, finished in orders.items():
            words = f"the bias is added {when} the gate is applied"
            yield Hypothesis(Cause.WRONG_BIAS, words, varied(with_zero_gates_applied(problem), finished=finished))


def _lost_bits(problem: StageProblem[Any], depth: int) -> Iterator[Hypothesis]:
    fp16 = NARROWINGS[1]  # Decoded MX operands are exact in bf16.
    narrowed = varied(inexact(problem), product=lambda self, q, routes, a, w: Sums.of_product(fp16(a), fp16(w), q))
    yield Hypothesis(fp16.cause, f"the decoded operands are {fp16.words}, whose range is too small", narrowed)
    # On other data the partial sums are not known to the last bit.
    if problem.case.is_exact:
        for size in (size for size in TILES[1:] if size < depth <= size * _MOST_PARTIAL_SUMS):
            for how, summation in list(narrow_summations(-(-depth // size)))[:2]:
                words = f"products are summed {size} at a time, and {how.format(BF16.name)}"
                in_parts = staticmethod(partial(_in_partial_sums, size, summation))
                yield Hypothesis(Cause.NARROW_ACCUMULATION, words, varied(problem, product=in_parts))


def _in_partial_sums(size: int, summation: Summation, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
    parts = [Estimate.exactly(left @ right) for left, right in zip(a.split(size, 1), w.split(size), strict=True)]
    return replace(Sums.of_product(a, w, quantum), value=summation(parts, BF16).value)
