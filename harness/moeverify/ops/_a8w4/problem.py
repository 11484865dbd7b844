"""What the problems of the two A8W4 stages share."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.operands.arguments import Arguments
from moeverify.ops._a8w4 import StageCase
from moeverify.ops._a8w4.expert_masks import masked_routing
from moeverify.ops.grouped_mm import Groups
from moeverify.ops.problem import Baseline, Problem
from moeverify.verdict.estimate import Estimate
from moeverify.verdict.expectation import in_batches, rows_per_piece
from moeverify.verdict.summation import Numerics, Sums, summed_in_fp32, with_fp8_blocks
from moeverify_references import E2M1, dequantize
from moeverify_references.formats import FORMAT_OF_DTYPE
from moeverify_references.mx import BLOCK
from moeverify_references.stages import expert_operands

StageCaseType = TypeVar("StageCaseType", bound=StageCase)


def given_operands(arguments: Arguments, a_axes: int) -> tuple[Tensor, Tensor]:
    a = arguments.tensor("a", (None,) * a_axes, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    w = arguments.tensor("w", (None, None, a.shape[-1] // 2), torch.uint8, torch.float4_e2m1fn_x2)
    return a, w.view(torch.uint8)


class StageProblem(Problem[StageCaseType]):
    token_operands = ("a", "a_scale")

    @classmethod
    def of_operands(cls, arguments: Arguments, case: StageCaseType, a: Tensor, w: Tensor) -> Self:
        if case.doweight and not arguments.has_gates:
            raise UsageError("the gates are missing: give topk_weights or sorted_weights, or doweight=False")
        operands = {"a": a, "w": w}
        for name, rows in (("a_scale", a.shape[:-1]), ("w_scale", w.shape[:-1])):
            shape = (*rows, a.shape[-1] // BLOCK)
            operands[name] = arguments.tensor(name, shape, torch.uint8, torch.float8_e8m0fnu).view(torch.uint8)
        if case.bias:
            operands["bias"] = arguments.tensor("bias", tuple(w.shape[:2]), torch.float32)
        return cls(case, arguments.routes(case), operands, a.new_zeros(w.shape[1], dtype=torch.float64))

    def arguments(self) -> dict[str, Any]:
        arguments = {**super().arguments(), "bias": self.operands.get("bias"), "expert_mask": None}
        return arguments | masked_routing(self.case, self.routes) if self.case.expert_mask else arguments

    def route_products(self, ids: Tensor, outputs: slice, k_pad: int = 0) -> Iterator[tuple[Tensor, Sums]]:
        """Batches of (flat route ids, the sums of their products with these rows of their experts' weights)."""

        def by_expert() -> Iterator[tuple[tuple[Tensor, Sums], int]]:
            a, a_scale, w, w_scale = (self.operands[name] for name in self.case.operands)
            for _, routes, rows, weight in expert_operands(a, a_scale, w[:, outputs], w_scale[:, outputs], ids, k_pad):
                step = rows_per_piece(len(weight))
                for some_routes, some_rows in zip(routes.split(step), rows.split(step), strict=True):
                    sums = self.product(some_rows, weight.T, self.quantum[outputs])
                    yield (some_routes, sums), sums.value.numel()

        for batch in in_batches(by_expert()):
            routes, sums = zip(*batch, strict=True)
            yield torch.cat(routes), Sums.joined(sums)

    @property
    def applies_gates(self) -> bool:
        return bool(self.case.doweight)

    def product(self, a: Tensor, w: Tensor, quantum: Tensor) -> Sums:
        return Sums.of_product(a, w, quantum)

    @abstractmethod
    def finished(self, routes: Tensor, products: Sums, outputs: slice) -> Sums:
        """The products with the gate and the bias, in this stage's order."""

    def gated(self, routes: Tensor, sums: Sums) -> Sums:
        return sums.times(self.routes.topk_weights.flatten()[routes, None].double()) if self.case.doweight else sums

    def biased(self, routes: Tensor, sums: Sums, outputs: slice) -> Sums:
        if not self.case.bias:
            return sums
        bias = self.operands["bias"][:, outputs][self.routes.topk_ids.flatten()[routes]]
        return sums.plus(bias.double(), self.quantum[outputs])

    def accumulated(self, routes: Tensor, products: Sums, finished: Sums, numerics: Numerics) -> Estimate:
        """`finished` is `products` with the gate and the bias, neither of which enters an FP8 instruction."""
        estimate = summed_in_fp32(finished, numerics.accumulator, terms_are_adjacent=True)
        return with_fp8_blocks(estimate, self.gated(routes, products), numerics.accumulator)

    def with_true_quantum(self, sums: Sums) -> Sums:
        """Fine data has exact products, but its gates and bias are no multiples of their quantum."""
        return sums if self.case.is_exact else replace(sums, quantum=torch.zeros_like(sums.quantum))

    def baseline(self) -> Baseline:
        a, a_scale, w, w_scale = (self.operands[name] for name in self.case.operands)
        groups = Groups.of(self.routes)
        rows = groups.routes // (self.case.top_k if a.dim() == 2 else 1)
        activations = dequantize(a, a_scale, FORMAT_OF_DTYPE[a.dtype]).bfloat16().flatten(0, -2)[rows]
        weights = activations.new_empty((*w.shape[:2], a.shape[-1]))
        for expert in range(len(w)):
            weights[expert] = dequantize(w[expert], w_scale[expert], E2M1)
        return Baseline(
            "bf16 _grouped_mm alone, on operands dequantised and gathered beforehand",
            lambda: groups.multiply(activations, weights.transpose(1, 2)),
        )
