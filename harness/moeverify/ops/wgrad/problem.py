"""What a wgrad kernel gets, what it may return, and what it may be doing wrong. It sums over an expert's routes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partialmethod
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.errors import UsageError
from moeverify.ops._gradients.problem import MOST_GATHERED_ELEMENTS, GatedSums, GradientProblem
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import TILES, Hypothesis, Scene, varied, with_fields, with_operands
from moeverify.ops.problem import Baseline, Part
from moeverify.ops.wgrad import WgradCase
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece, rows_per_piece, zero_pieces
from moeverify.oracle.output import Array, Arrays, ArraysForm, Output, OutputForm, tensors_of
from moeverify.oracle.statistics import Sampling
from moeverify.oracle.summation import Numerics, Sums, declared_roundings, with_narrow_roundings
from moeverify.outcome import Cause
from moeverify.product.experts import Groups, expert_products, in_bf16, row_index
from moeverify.product.narrowing import DECLARE_ACCUMULATION, Summation, narrow_summations
from moeverify.routing import names_gates
from moeverify.routing.routes import Routes
from moeverify.routing.sorted_rows import Misrouting
from moeverify_references.formats import power_of_two, round_to
from moeverify_references.routing import routes_by_expert

# Beyond this, a hypothesis would cost more than the case itself.
_MOST_PARTIAL_SUMS = 300
# For telling by least squares which routes had other gates.
_MOST_ROUTES = 2048
_LEAST_ELEMENTS_PER_ROUTE = 8
# The share of the squared error that other gates must account for.
_LEAST_EXPLAINED = 0.9
_DEVIATIONS = 8


class WgradProblem(GradientProblem[WgradCase]):
    @staticmethod
    def most_terms(case: WgradCase, routes: Routes) -> int:
        return max(1, int(routes.topk_ids[routes.live].bincount(minlength=1).max()))

    @staticmethod
    def spread_over_binades(case: WgradCase, draws: Draws, grad: Tensor, input: Tensor, reach: int) -> None:
        # A token's factor cancels in the product, so that no token drowns the others.
        tokens = draws.integers("token exponent", -reach, reach, case.T)[:, None, None]
        grad *= power_of_two(draws.integers("grad exponent", -reach, reach, case.N) + tokens).float()
        input *= power_of_two(draws.integers("input exponent", -reach, reach // 2, case.K) - tokens).float()
        input[..., 1:][..., draws.one_in("zero column", 8, case.K - 1)] = 0

    @staticmethod
    def pair_up(routes: Routes, grad: Tensor, input: Tensor) -> None:
        """Each odd token takes the routes of the token before it, and undoes seven eighths of its effect."""
        paired = len(grad) // 2 * 2
        for rows in (routes.topk_ids, routes.topk_weights, grad, input):
            rows[0:paired:2] = rows[1:paired:2]
        grad[1:paired:2] *= -0.875

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        operands = zip("NK", WgradCase.operands, cls.given_formats(arguments, "input"), strict=True)
        sizes = {size: arguments.shape(name, fmt, 2)[1] for size, name, fmt in operands}
        shape = arguments.get("weight_shape")
        if shape is not None and not (isinstance(shape, Sequence) and all(isinstance(n, Integral) for n in shape)):
            raise UsageError(f"weight_shape must be three whole numbers, not {shape!r}")
        if shape is not None and tuple(shape)[1:] != tuple(sizes.values()):
            raise UsageError(f"weight_shape is {tuple(shape)}, but grad and input give (E, {sizes['N']}, {sizes['K']})")
        experts = arguments.count("num_experts") if shape is None else int(shape[0])
        return cls.of_sizes(arguments, WgradCase, E=experts, K=sizes["K"])

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "weight_shape": self.result.shape}

    def presented_to(self, parameters: Collection[str]) -> Self:
        """A kernel that names no gates gets each route as a token of its own, with the gate already applied."""
        case, gates = self.case, self.routes.topk_weights.reshape(-1, 1)
        if not case.gated or names_gates(parameters):
            return self
        rows = self._gathered(torch.arange(case.routes, device=self.device))
        grad = rows.pop("grad")
        gated = (grad.float() * gates).to(grad.dtype).masked_fill(gates == 0, 0)
        plain: Any = case.but(T=case.routes, top_k=1, gated=False, grad_per_route=False, input_per_route=False)
        return replace(
            self,
            case=plain,
            routes=Routes(self.routes.topk_ids.reshape(-1, 1), torch.ones_like(gates), case.E),
            operands={"grad": gated, **{name: tensor.nan_to_num() for name, tensor in rows.items()}},
        )

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        if not self.case.bias_grad:
            return super().logical_form(parameters)
        dw = Array("dw", self.result.shape, (self.result_dtype,))
        db = Array("bias gradient", self.result.shape[:2], (torch.float32, self.result_dtype))
        return ArraysForm(self.result.axes, self.device, None, arrays=(dw, db))

    def parts(self, output: Arrays, numerics: Numerics) -> Iterator[Part]:
        """The bias gradient is the weight gradient for an input of ones."""
        (dw, db), alone = tensors_of(output), with_fields(self, bias_grad=False)
        yield alone.as_part("the weight gradient", Output(dw), numerics)
        of_ones = replace(
            with_fields(alone, K=1, w_format="", input_per_route=False),
            operands={**self.operand("grad").tensors, "input": dw.new_ones((self.case.T, 1))},
            quantum=self.quantum_of_grad,
            places={name: places for name, places in self.places.items() if name == "grad"},
        )
        yield of_ones.as_part("the bias gradient", Output(db[..., None]), numerics)

    def sampling(self, numerics: Numerics) -> Sampling:
        # A rounded operand element reaches a whole row or column of dW.
        case = self.case
        rounds_operands = case.gated or self.decoded_operands or (numerics.tf32 and "fp32" in case.formats)
        return Sampling(max(case.N, case.K) if rounds_operands else 1)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        grad, input = self.inputs
        for rows, sums in expert_products(grad, input, self.contributing, self._multiply):
            yield Piece(rows, self._estimate(sums, numerics))
        yield from self._idle_experts(self.contributing)

    def baseline(self) -> Baseline:
        groups, (grad, input) = Groups.of(self.routes), map(in_bf16, self.inputs)
        grad_rows, input_rows = (row_index(operand.slot, groups.routes, self.case.top_k) for operand in self.inputs)
        gates = groups.gates(self.routes)
        return Baseline(
            "gather, gate and bf16 _grouped_mm",
            lambda: groups.multiply((grad[grad_rows] * gates).T, input[input_rows]),
        )

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield from super().faults(scene)
        case, most = self.case, self.most_terms(self.case, self.routes)
        order = scene.sorted_rows and scene.sorted_rows.row_of_route(case.routes)
        for size in (size for size in TILES if size < most <= size * _MOST_PARTIAL_SUMS):
            for how, summation in narrow_summations(-(-most // size)):
                words = f"routes are summed {size} at a time, and {how.format(self.fmt.name)}. {DECLARE_ACCUMULATION}"
                in_parts = partialmethod(WgradProblem._in_partial_sums, size, summation, order)
                yield Hypothesis(Cause.NARROW_ACCUMULATION, words, varied(self, expected=in_parts))
        yield from self._misplaced_blocks()
        routes = torch.arange(case.routes, device=self.device)
        for name in case.operands:
            for words, gated in self.truncated_gatings(name):
                gating = Misrouting(Cause.TRUNCATION, words, routes, self.routes.topk_ids.flatten(), routes >= 0)
                if spread := self.misrouted(gating):
                    ungated = with_fields(with_operands(spread, **{name: gated}), gated=False)
                    yield Hypothesis(Cause.TRUNCATION, words, ungated)

    def misrouted(self, fault: Misrouting) -> Self | None:
        """Each route that is summed becomes a token of its own, so one may be summed several times."""
        case, gates = self.case, self.routes.topk_weights.flatten()[fault.routes]
        if case.routes * (case.N + case.K) > MOST_GATHERED_ELEMENTS or (fault.ungated is not None and not case.gated):
            return None
        gates = gates if fault.ungated is None else gates.masked_fill(fault.ungated, 1)
        plain = with_fields(self, T=len(gates), top_k=1, grad_per_route=False, input_per_route=False)
        routes = Routes(fault.experts[:, None], gates[:, None], case.E)
        return replace(plain, routes=routes, operands=self._gathered(fault.routes), places={})

    def misweighted_routes(self, output: Output, unit: int) -> Tensor | None:
        routes = (self.routes.topk_ids.flatten() == unit).nonzero().flatten()
        grad, input = (self.rows_of(name, routes) for name in self.case.operands)
        found = _misweighted(self.routes.gates_of(routes)[:, 0], grad, input, output.values[unit])
        return None if found is None else routes[found]

    def _multiply(self, routes: Tensor, transposed_grad: Tensor, input: Tensor) -> GatedSums:
        fmt, gates, grad = self.fmt, self.routes.gates_of(routes), transposed_grad.T
        # What multiplies a gated element that underflows.
        partners = grad.abs().sum(0)[:, None] + input.abs().sum(0)
        return GatedSums(
            **vars(Sums.of_product((gates * grad).T, input, self.gated_quantum)),
            gate_error=((round_to(gates, fmt) - gates) * grad).T @ input,
            underflow=partners * fmt.least_normal * fmt.unit_roundoff,
        )

    def _estimate(self, sums: GatedSums, numerics: Numerics) -> Estimate:
        estimate = self.accumulated(sums, numerics, terms_are_adjacent=False)
        return with_narrow_roundings(estimate, sums, declared_roundings(sums, numerics), self.fmt)

    def _idle_experts(self, routes: Routes) -> Iterator[Piece]:
        idle = ~torch.isin(torch.arange(self.case.E, device=self.device), routes.topk_ids)
        return zero_pieces(idle.repeat_interleave(self.case.N).nonzero().flatten(), self.case.K)

    def _gathered(self, routes: Tensor) -> dict[str, Tensor]:
        parts = (operand.gathered(row_index(operand.slot, routes, self.case.top_k)) for operand in self.inputs)
        return {name: tensor for part in parts for name, tensor in part.items()}

    def _misplaced_blocks(self) -> Iterator[Hypothesis]:
        """Ways to find a sorted row's block of scales."""
        if not self.places:
            return
        places, ids = next(iter(self.places.values())), self.routes.topk_ids.flatten().long().clamp(0, self.case.E - 1)
        live_places = places.masked_fill(places < 0, torch.iinfo(torch.int64).max)
        starts = places.new_zeros(self.case.E).scatter_reduce_(0, ids, live_places, "amin", include_self=False)
        ways = {
            "its place in its own group, without the group's start": (places - starts[ids]).clamp(min=0),
            "the place that it would have without the padding": live_places.argsort().argsort(),
        }
        for words, wrong in ways.items():
            for names in dict.fromkeys([tuple(self.places), *((name,) for name in self.places)]):
                misplaced = replace(self, places={**self.places, **dict.fromkeys(names, wrong)})
                yield Hypothesis(
                    Cause.WRONG_SCALES, f"a row of {' and '.join(names)} has the scales of {words}", misplaced
                )

    def _in_partial_sums(
        self, size: int, summation: Summation, order: Tensor | None, numerics: Numerics
    ) -> Iterator[Piece]:
        """As `expected`, for a kernel that sums `size` routes at a time, in the `order` of their sorted rows."""
        case = self.case
        for expert, routes in routes_by_expert(self.routes.topk_ids, case.E):
            parts = (routes if order is None else routes[order[routes].argsort()]).split(size)
            factors = [(part, self.rows_of("grad", part).T, self.rows_of("input", part)) for part in parts]
            step = max(1, rows_per_piece(case.K) // (8 * len(parts)))
            for rows in torch.arange(case.N, device=self.device).split(step):
                sums = (self._multiply(part, grad[rows], input) for part, grad, input in factors)
                total = summation([self._estimate(one, numerics) for one in sums], self.fmt)
                yield Piece(expert * case.N + rows, total)
        yield from self._idle_experts(self.routes)


def _misweighted(gates: Tensor, grad: Tensor, input: Tensor, result: Tensor) -> Tensor | None:
    """Which rows have another gate in `result`, which is linear in them. None if no choice of gates gives it."""
    if not 0 < len(gates) <= min(_MOST_ROUTES, result.numel() // _LEAST_ELEMENTS_PER_ROUTE):
        return None
    error = result - (gates[:, None] * grad).T @ input
    gram = (grad @ grad.T) * (input @ input.T)
    if not (error.isfinite().all() and gram.isfinite().all()):
        return None
    inverse = torch.linalg.pinv(gram.cpu(), hermitian=True).to(gram.device)
    change = inverse @ ((grad @ error) * input).sum(1)
    residual = (error - (change[:, None] * grad).T @ input).square()
    if residual.sum() > (1 - _LEAST_EXPLAINED) * error.square().sum():
        return None
    # A permitted rounding of a gate is no fault, however clearly it shows.
    floor = torch.maximum(_DEVIATIONS * (residual.mean() * inverse.diagonal()).sqrt(), gates.abs() * 2.0**-7)
    found: Tensor = change.abs() > floor + 2.0**-30 * gates.abs().max()
    return found if found.any() else None


PROBLEM = WgradProblem
