"""What the problems of `gemm` and the two stages share: the product in any formats, with its gate and bias."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.formats import format_named
from moeverify.formats.operand import EVERYTHING, FLOAT_DTYPES
from moeverify.ops._forward import OPERAND_ARGUMENTS, ForwardCase
from moeverify.ops._forward.faults import product_faults
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene
from moeverify.ops.problem import Baseline, Problem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.requantized import Doubt
from moeverify.oracle.summation import Numerics, Sums, summed_in_fp32, with_fp8_instructions, with_tf32
from moeverify.product.draws import SHORT_DATA
from moeverify.product.experts import Groups, expert_products, in_bf16, row_index, terms_of_row
from moeverify.routing.routes import Routes
from moeverify_references.formats import FORMAT_OF_DTYPE, FP32, FloatFormat, round_to

ForwardCaseType = TypeVar("ForwardCaseType", bound=ForwardCase)


@dataclass(frozen=True)
class _DoubtfulSums(Sums):
    """Of operands that a kernel may hold a little otherwise.

    Rounding the weights moves a sum by `shift`. All else may move it by `reach`, and is likely to by about `noise`.
    """

    shift: Tensor
    reach: Tensor
    noise: Tensor


@dataclass(frozen=True, eq=False)
class ForwardProblem(Problem[ForwardCaseType]):
    own_bias_at: ClassVar[str] = "before_gate"
    # Whether exact data was drawn to fit one FP8 instruction, which is not so if a quantiser made the activations.
    is_drawn_for_fp8: ClassVar[bool] = True

    # For each row of the activations, if an earlier step of a layer made them.
    doubt: Doubt | None = field(default=None, kw_only=True)

    @classmethod
    def of_sizes(cls, arguments: Arguments, case_type: type[ForwardCaseType], **sizes: Any) -> Self:
        arguments = arguments.with_local_ids(sizes["E"])
        case = arguments.case(case_type, **sizes)
        if case.doweight and not arguments.has_gates:
            raise UsageError("the gates are missing: give topk_weights or sorted_weights, or doweight=False")
        operands = arguments.operands(case)
        quantum = operands["w"].new_zeros(operands["w"].shape[1], dtype=torch.float64)
        return cls(case, arguments.routes(case), operands, quantum)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), **{name: self.operands.get(name) for name in OPERAND_ARGUMENTS}}

    @property
    def applies_gates(self) -> bool:
        return bool(self.case.doweight)

    @property
    def bias_at(self) -> str:
        return self.conventions.bias_at or self.own_bias_at

    @property
    def contributing(self) -> Routes:
        is_bias_ungated = self.case.bias and self.bias_at == "after_gate"
        return self.routes if is_bias_ungated else super().contributing

    @property
    def fmt(self) -> FloatFormat:
        """That of a plain result, and of what a kernel may round on the way to it."""
        return FORMAT_OF_DTYPE[FLOAT_DTYPES[self.case.plain_format]]

    @property
    def has_short_sums(self) -> bool:
        """Whether the data was drawn so that no narrow instruction loses a bit of its elements' products."""
        return self.case.data in SHORT_DATA

    def route_products(self, routes: Routes, outputs: slice = EVERYTHING) -> Iterator[tuple[Tensor, Sums, Sums]]:
        """Batches of (flat route ids, the sums of their products, and those with the gate and the bias)."""
        multiply = partial(self.product, self.quantum[outputs])
        for some, products in expert_products(self.operand("a"), self.operand("w"), routes, multiply, outputs):
            finished = self.finished(some, products, outputs)
            if not self.case.is_exact:  # Fine data may have exact products, but not so its gates and bias.
                finished = replace(finished, quantum=torch.zeros_like(finished.quantum))
            yield some, products, finished

    def product(self, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
        if self.doubt is None and not self._may_round_weights:
            return Sums.of_product(a, w, quantum)
        sizes, value = a.abs(), a @ w
        shift = reach = noise = torch.zeros_like(value)
        if self._may_round_weights:
            # The kernel's fp32 weight is itself rounded, so one at a midpoint may go either way.
            slack = 2 * format_named(self.case.w_format).scale_roundings * FP32.unit_roundoff
            inner, outer = (round_to(w * (1 + side * slack), self.fmt) for side in (-1, 1))
            shift = a @ (inner - w)
            reach = noise = sizes @ (outer - inner).abs()
        if self.doubt:
            rows = row_index(self.case.slots[0], routes, self.case.top_k)
            reach = reach + self.doubt.reach[rows] @ w.abs()
            noise = noise + (self.doubt.likely_reach[rows].square() @ w.square()).sqrt()
            # The errors of summing depend on the largest terms that there may be.
            sizes = sizes + self.doubt.reach[rows]
        sums = replace(Sums.of_product(sizes, w.abs(), quantum), value=value)
        return _DoubtfulSums(**vars(sums), shift=shift, reach=reach, noise=noise)

    def finished(self, routes: Tensor, products: Sums, outputs: slice) -> Sums:
        if self.bias_at == "after_gate":
            return self.biased(routes, self.gated(routes, products), outputs)
        return self.gated(routes, self.biased(routes, products, outputs))

    def factors(self, routes: Tensor) -> Tensor:
        """What multiplies each route's product, as a column."""
        gates = self.routes.gates_of(routes)
        return gates if self.case.doweight else torch.ones_like(gates)

    def gated(self, routes: Tensor, sums: Sums) -> Sums:
        return sums.times(self.factors(routes)) if self.case.doweight else sums

    def biased(self, routes: Tensor, sums: Sums, outputs: slice) -> Sums:
        if not self.case.bias:
            return sums
        bias = self.operands["bias"][:, outputs][self.routes.topk_ids.flatten()[routes]]
        return sums.plus(bias.double(), self.quantum[outputs])

    def accumulated(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        """`finished` is `products` with the gate and the bias, neither of which enters a matrix instruction."""
        formats, gated = self.case.formats, self.gated(routes, products)
        scalings = sum(format_named(name).scale_roundings for name in formats)
        finished = replace(finished, count=finished.count + scalings)
        estimate = summed_in_fp32(finished, numerics.accumulator, terms_are_adjacent=True)
        if not self.has_short_sums:
            if not self.is_drawn_for_fp8:
                gated = self.gated(routes, products.in_fp8(numerics))
            estimate = with_fp8_instructions(estimate, gated, numerics.for_formats(formats))
        if numerics.tf32 and "fp32" in formats and not (self.has_short_sums and self.case.is_exact):
            estimate = with_tf32(estimate, gated, cut_operands=2)
        if not isinstance(products, _DoubtfulSums):
            return estimate
        factors = self.factors(routes)
        estimate = estimate.maybe_shifted(factors * products.shift)
        return estimate.widened(
            factors.abs() * products.reach, torch.zeros_like(factors), factors.abs() * products.noise
        )

    def terms_of(self, row: int) -> dict[str, Tensor]:
        gates = self.routes.topk_weights
        routes = self.routes if self.case.doweight else replace(self.routes, topk_weights=torch.ones_like(gates))
        return terms_of_row(self.operand("a"), self.operand("w"), routes, self.result, row)

    def doubled(self) -> Self:
        return self.with_outputs_times(torch.full((1,), 2, device=self.device))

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
        return product_faults(self)

    @property
    def _may_round_weights(self) -> bool:
        """To the dtype of 16-bit activations, where that could change one."""
        a_format, w_format = self.case.formats
        is_held = w_format == a_format or (a_format == "bf16" and format_named(w_format).is_mx)
        return a_format in ("bf16", "fp16") and not is_held and not self.conventions.rounds_once
