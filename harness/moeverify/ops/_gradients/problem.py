"""What the problems of the two gradients share."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from moeverify.cases.case import Slot
from moeverify.cases.draws import Draws
from moeverify.formats.operand import FLOAT_DTYPES, FloatOperand
from moeverify.formats.quantizer import truncated
from moeverify.ops._gradients import GradientCase
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import (
    Hypothesis,
    Scene,
    misread,
    misread_alike,
    tails,
    with_fields,
    with_operands,
    without_tail,
)
from moeverify.ops.problem import Problem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.summation import Numerics, Sums, summed_in_fp32, with_fp8_instructions, with_tf32
from moeverify.outcome import Cause
from moeverify.product.draws import Factors
from moeverify.product.experts import row_index, terms_of_row
from moeverify.product.narrowing import NARROWINGS
from moeverify.routing.routes import LEAST_EXACT_GATE, Routes, draw_routes
from moeverify_references.formats import FORMAT_OF_DTYPE, FloatFormat, power_of_two, round_to

GradientCaseType = TypeVar("GradientCaseType", bound=GradientCase)

# With this many terms of at most 12 quanta, sums nearly always fit bf16's 8 bits.
_SPARSE_TERMS = 24
# The expected sum of magnitudes, in quanta, that still leaves fp32 sums exact.
_DENSE_MAGNITUDE = 1 << 21
_DENSE_UNIT = 2.0**-4
_MOST_FINE_TERMS = 32
# Beyond this, a hypothesis would cost more than the case itself.
MOST_GATHERED_ELEMENTS = 1 << 27


@dataclass(frozen=True)
class GatedSums(Sums):
    """With the systematic effect of the roundings in gating, and the most that underflow can add."""

    gate_error: Tensor
    underflow: Tensor


class GradientProblem(Problem[GradientCaseType]):
    peers_use_cosine = True

    @staticmethod
    @abstractmethod
    def most_terms(case: GradientCaseType, routes: Routes) -> int:
        """Of any one sum."""

    @staticmethod
    @abstractmethod
    def spread_over_binades(case: GradientCaseType, draws: Draws, grad: Tensor, other: Tensor, reach: int) -> None:
        """Make wide data, with factors of up to 2**reach. Row operands come as [T, 1 or top_k, width]."""

    @staticmethod
    @abstractmethod
    def pair_up(routes: Routes, grad: Tensor, other: Tensor) -> None:
        """Make data whose terms nearly cancel."""

    @classmethod
    def draw(cls, case: GradientCaseType, draws: Draws, fp8: torch.dtype) -> Self:
        routes, slots = draw_routes(case, draws), case.slots[:2]
        if not case.gated:
            routes.topk_weights.fill_(1)
        if case.has_own_formats:
            operands, quantum = Factors(case.data, draws, fp8, terms=cls.most_terms(case, routes)).operands(slots)
        else:
            operands, quantum = cls._draw_floats(case, routes, draws)
        if case.extra == "nan_under_zero_gate" and case.gated:
            for slot in (slot for slot in slots if "token" in slot.axes):
                _by_token(slot, operands[slot.name])[(routes.topk_weights == 0).all(1)] = torch.nan
        return cls(case, routes, operands, quantum[:1])

    @classmethod
    def _draw_floats(cls, case: GradientCaseType, routes: Routes, draws: Draws) -> tuple[dict[str, Tensor], Tensor]:
        slots = case.slots[:2]
        *factors, quantum = _draw_factors(case, draws, cls.most_terms(case, routes), slots[1].shape)
        grad, other = (_by_token(slot, factor) for slot, factor in zip(slots, factors, strict=True))
        if case.data == "wide":
            # A few factors of up to 2**reach leave a product normal.
            reach = 2 if case.dtype == "fp16" else 40
            cls.spread_over_binades(case, draws, grad, other, reach)
            _spread_tokens(case, routes, draws, grad, reach)
        elif case.data == "cancel":
            cls.pair_up(routes, grad, other)
        operands = {slot.name: factor.to(FLOAT_DTYPES[case.dtype]) for slot, factor in zip(slots, factors, strict=True)}
        return operands, torch.full((1,), quantum, dtype=torch.float64, device=draws.device)

    @staticmethod
    def given_formats(arguments: Arguments, other: str) -> tuple[str, str]:
        """Unless it is told otherwise, the other operand has grad's."""
        first = arguments.formats("grad", other, ("bf16", "bf16"))["a_format"]
        return first, arguments.get("w_format") or first

    @classmethod
    def of_sizes(cls, arguments: Arguments, case_type: type[GradientCaseType], **sizes: int) -> Self:
        first, second = cls.given_formats(arguments, case_type.operands[1])
        (rows, outputs), top_k = arguments.shape("grad", first, 2), arguments.top_k()
        is_plain = first == second and first in FLOAT_DTYPES
        fields = {"dtype": first} if is_plain else {"a_format": first, "w_format": second}
        tokens = rows // top_k if arguments.get("grad_per_route") else rows
        case = arguments.case(case_type, T=tokens, top_k=top_k, N=outputs, gated=arguments.has_gates, **sizes, **fields)
        operands = arguments.operands(case)
        return cls(case, arguments.routes(case), operands, operands["grad"].new_zeros(1, dtype=torch.float64))

    def arguments(self) -> dict[str, Any]:
        no_scales = {f"{name}_scale": None for name in self.case.operands}
        return no_scales | super().arguments() | dict(zip(self.case.format_fields, self.case.format_pair, strict=True))

    @property
    def uses_gates(self) -> bool:
        return self.case.gated

    @property
    def fmt(self) -> FloatFormat:
        return FORMAT_OF_DTYPE[FLOAT_DTYPES[self.case.dtype]]

    @property
    def gated_quantum(self) -> Tensor:
        return self.quantum * (LEAST_EXACT_GATE if self.case.gated else 1)

    @property
    def quantum_of_grad(self) -> Tensor:
        """As `quantum`, for its elements alone."""
        if self.case.has_own_formats:
            return torch.zeros_like(self.quantum)
        return self.quantum / _DENSE_UNIT if self.case.data == "rounding" else self.quantum

    def rows_of(self, name: str, routes: Tensor) -> Tensor:
        """The float64 rows of an operand that these routes read."""
        operand = self.operand(name)
        return operand.decode(row_index(operand.slot, routes, self.case.top_k))

    def terms_of(self, row: int) -> dict[str, Tensor]:
        grad, other = self.inputs
        return terms_of_row(grad, other, self.routes, self.result, row)

    def doubled(self) -> Self:
        (grad, other), one = self.inputs, self.quantum.new_ones(1, 1)
        if self.case.has_own_formats:
            return self.with_tensors(grad.times(2 * one).tensors)
        return self.with_tensors({**grad.times(-2 * one).tensors, **other.times(-one).tensors})

    @property
    def decoded_operands(self) -> int:
        """How many a kernel may have to decode before it multiplies them, and so round to 16 bits.

        FP8 goes straight into a matrix instruction only with FP8, and only if no gate or scale changes with each term.
        """
        formats = [operand.format for operand in self.inputs]
        is_direct = all(fmt.is_quantized and fmt.block[not fmt.is_summed_down] != 1 for fmt in formats)
        return 0 if is_direct and not self.case.gated else sum(fmt.scale_roundings > 0 for fmt in formats)

    def accumulated(self, sums: GatedSums, numerics: Numerics, terms_are_adjacent: bool) -> Estimate:
        """The fp32 sum, of operands that may have been decoded, gated, rounded and cut to TF32."""
        case, scalings = self.case, sum(operand.format.scale_roundings for operand in self.inputs)
        estimate = summed_in_fp32(replace(sums, count=sums.count + scalings), numerics.accumulator, terms_are_adjacent)
        # Fine data has few terms in each sum, unless its rows are too short to thin them out.
        if not (case.data == "fine" and (terms_are_adjacent or case.routes <= _MOST_FINE_TERMS * case.N)):
            estimate = with_fp8_instructions(estimate, sums.in_fp8(numerics), numerics.for_formats(case.formats))
        # Exact data passes through every rounding of an operand unchanged.
        if case.is_exact:
            return estimate
        unit, spread = self.fmt.unit_roundoff, sums.energy.sqrt()
        gates_an_operand = case.gated and not self.conventions.rounds_once
        if gates_an_operand:
            estimate = estimate.widened(
                (2 + unit) * unit * sums.magnitude + sums.underflow,
                drift=sums.gate_error.abs() + sums.underflow,
                noise=unit * spread / math.sqrt(3),
            )
        if (decoded := self.decoded_operands) and not self.conventions.rounds_once:
            # Equal codes under one scale round alike, so their errors need not average out.
            estimate = estimate.widened(
                math.expm1((decoded + 0.1) * unit) * sums.magnitude + sums.underflow,
                drift=decoded * unit * sums.value.abs() + sums.underflow,
                noise=unit * spread * math.sqrt(decoded / 3),
            )
        # A 16-bit operand fits TF32, unless it has been gated in fp32.
        cut_operands = 2 if "fp32" in case.formats or decoded else int(gates_an_operand)
        return with_tf32(estimate, sums, cut_operands) if numerics.tf32 and cut_operands else estimate

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        for operand, axis in zip(reversed(self.inputs), "KN", strict=True):
            yield from misread(self, operand)
            for kept, how in tails(operand.slot.shape[-1]).items():
                words = f"nothing is computed from {axis} = {kept} on, {how}"
                yield without_tail(kept, words, with_operands(self, **operand.cut(kept).tensors))
        yield from misread_alike(self, *self.inputs)
        floats = [operand for operand in self.inputs if isinstance(operand, FloatOperand)]
        for narrowing in NARROWINGS:
            if floats and narrowing.fmt != self.fmt:
                narrowed = with_operands(self, **{operand.slot.name: narrowing(operand.values) for operand in floats})
                yield Hypothesis(narrowing.cause, f"the operands are {narrowing.words}", narrowed)
        for name in (operand.slot.name for operand in self.inputs if "slot" in operand.slot.axes):
            words = f"{name} is indexed by token, though it has a row per route"
            yield Hypothesis(Cause.OPTION_IGNORED, words, with_fields(self, **{f"{name}_per_route": False}))

    def truncated_gatings(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Ways to truncate an operand once it is gated: in words, and their results, with a row for each route."""
        case, fmt, gates = self.case, self.fmt, self.routes.topk_weights.reshape(-1, 1)
        is_affordable = case.routes * self.operand(name).slot.shape[-1] <= MOST_GATHERED_ELEMENTS
        if case.gated and not case.is_exact and is_affordable and isinstance(self.operand(name), FloatOperand):
            rows = self.rows_of(name, torch.arange(case.routes, device=self.device)).float()
            factors = {
                "": gates,
                ", after the gate is too": truncated(gates, fmt),
                ", with a rounded gate": round_to(gates, fmt),
            }
            for words, factor in factors.items():
                yield f"the gated {name} is truncated to {fmt.name}{words}", truncated(rows * factor.float(), fmt)


def _draw_factors(case: GradientCase, draws: Draws, terms: int, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, float]:
    """(grad, the other operand, a power of two that divides their products or 0), for sums of up to `terms`."""
    grad_shape, (_, other) = (case.grad_rows, case.N), case.operands
    # Keeps a sum of one sign within fp16's range.
    headroom = 2.0 ** -max(0, terms.bit_length() - 10)
    match case.data:
        case "exact":
            period = min(case.N, math.ceil(terms / _SPARSE_TERMS))
            phase = draws.integers("phase", 0, period - 1, case.grad_rows)[:, None]
            kept = torch.arange(case.N, device=draws.device) % period == phase
            return draws.nonzero("grad", 2, *grad_shape) * kept, draws.nonzero(other, 3, *shape), 1.0
        case "rounding":
            most = max(1, min(63, math.isqrt(_DENSE_MAGNITUDE // terms)))
            grad = draws.nonzero("grad", most, *grad_shape) * _DENSE_UNIT
            return grad, draws.nonzero(other, most, *shape) * _DENSE_UNIT, _DENSE_UNIT**2
        case "constant":
            grad = torch.full(grad_shape, headroom, device=draws.device)
            return grad, torch.ones(shape, device=draws.device), headroom
        case "positive":
            return draws.bell("grad", *grad_shape).abs() * headroom, draws.bell(other, *shape).abs(), 0.0
        case _:
            return draws.bell("grad", *grad_shape), draws.bell(other, *shape), 0.0


def _by_token(slot: Slot, tensor: Tensor) -> Tensor:
    """A row operand as a view of [T, 1 or top_k, width]."""
    if "token" not in slot.axes:
        return tensor
    return torch.unflatten(tensor, 0, (slot.axes["token"], slot.axes.get("slot", 1)))


def _spread_tokens(case: GradientCase, routes: Routes, draws: Draws, grad: Tensor, reach: int) -> None:
    """Move a power of two from each token's grad to its gates, and give some tokens a grad of zeros."""
    if case.gated:
        gates = power_of_two(draws.integers("gate exponent", -reach // 2, reach // 8, case.T)).float()[:, None]
        routes.topk_weights.mul_(gates)
        grad /= gates[..., None]
    grad[draws.one_in("zero token", 8, case.T) & ~routes.anchors] = 0
