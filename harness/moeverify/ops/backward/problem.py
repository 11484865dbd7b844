"""What a differentiable layer gets, and what its output and its four gradients may be.

Each of the five is judged as the answer to a problem of its own, which differs only in what is `wanted`.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.architectures import IEEE
from moeverify.cases.case import Role, Slot
from moeverify.cases.draws import Draws
from moeverify.errors import UsageError
from moeverify.formats.operand import FLOAT_DTYPES, float_format_of
from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.ops.backward import BackwardCase
from moeverify.ops.backward.bounds import ExpertPass
from moeverify.ops.backward.faults import backward_faults
from moeverify.ops.hypothesis import Hypothesis, Scene
from moeverify.ops.problem import Baseline, Expected, Part, Problem, judged_in_turn
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import Piece, rows_per_piece, zero_pieces
from moeverify.oracle.judge import Judgement
from moeverify.oracle.output import Array, Arrays, ArraysForm, Output, OutputForm, tensors_of
from moeverify.oracle.statistics import Sampling
from moeverify.oracle.summation import Numerics
from moeverify.product.experts import Groups
from moeverify.product.token_sums import Addends, Adding, summed_by_token
from moeverify.routing.routes import draw_routes
from moeverify_references import Activation
from moeverify_references.formats import FORMAT_OF_DTYPE, power_of_two
from moeverify_references.routing import routes_by_expert

_RESULTS = ("out", "dx", "dw1", "dw2", "dgates")
# A product of several normal values has heavy tails: so many elements of h average out an error as well as one would.
_KURTOSIS = 64
_FEW_ROUTES = 8


@dataclass(frozen=True, eq=False)
class BackwardProblem(Problem[BackwardCase]):
    peers_use_cosine = True

    # One of the results, or None for them all.
    wanted: str | None = None

    @classmethod
    def draw(cls, case: BackwardCase, draws: Draws, fp8: torch.dtype) -> Self:
        dtype = FLOAT_DTYPES[case.dtype]
        operands = {slot.name: draws.bell(slot.name, *slot.shape, dtype=dtype) for slot in case.slots[:-1]}
        # Pre-activations and outputs are then about 2, and the sums over an expert's routes fit fp16.
        operands["w1"] *= 2.0 ** round(0.5 - math.log2(case.D) / 2)
        operands["w2"] *= 2.0 ** round(-math.log2(case.I) / 2)
        operands["grad"] *= 0.25
        if case.data == "wide":  # But for fp16, some pre-activations pass 89, where exp overflows fp32.
            most, reach = (2, 2) if case.dtype == "fp16" else (5, 20)
            operands["x"] *= power_of_two(draws.choice("x exponent", [-4, 0, 0, most], case.T, 1)).to(dtype)
            operands["grad"] *= power_of_two(draws.choice("grad exponent", [-reach, 0, 0], case.T, 1)).to(dtype)
        return cls(case, draw_routes(case, draws), operands, operands["x"].new_zeros(1))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        x = arguments.tensor("x", (None, None), *FLOAT_DTYPES.values())
        experts, width, inner = arguments.tensor("w2", (None, x.shape[1], None), x.dtype).shape
        if not arguments.has_gates:
            raise UsageError("the gates are missing: give topk_weights")
        sizes = {"T": len(x), "E": experts, "top_k": arguments.top_k(), "D": width, "I": inner}
        case = arguments.case(BackwardCase, **sizes, dtype=float_format_of(x.dtype))
        return cls(case, arguments.routes(case), arguments.operands(case), x.new_zeros(1))

    @property
    def result(self) -> Slot:
        if self.wanted == "dgates":
            return Slot("dgates", {"token": self.case.T, "slot": self.case.top_k, "gate": 1}, "fp32", Role.RETURNED)
        like = self.wanted.removeprefix("d") if self.wanted else "out"
        return next(slot for slot in self.case.slots if slot.name == like)

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        if self.wanted:
            return super().logical_form(parameters)
        arrays = [Array(name, replace(self, wanted=name).result.shape, (self.result_dtype,)) for name in _RESULTS[:-1]]
        dgates = Array("dgates", self.routes.topk_ids.shape, (torch.float32, self.result_dtype))
        return ArraysForm(self.result.axes, self.device, None, arrays=[*arrays, dgates])

    def parts(self, output: Arrays, numerics: Numerics) -> Iterator[Part]:
        *others, dgates = tensors_of(output)
        for name, tensor in zip(_RESULTS[:-1], others, strict=True):
            yield replace(self, wanted=name).as_part(name, Output(tensor), numerics)
        part = replace(self, wanted="dgates").as_part("dgates", Output(dgates[..., None]), numerics)
        # A few routes' gradients may all be near zero by chance, and the case has still judged the rest.
        is_blind = part.verdict.blind and int(self.routes.live.sum()) >= _FEW_ROUTES
        yield replace(part, verdict=replace(part.verdict, blind=is_blind))

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Judgement:
        if not isinstance(output, Arrays):
            return super().judge(output, form, expected, numerics)
        parts = list(self.parts(output, numerics))
        verdict, wrong = judged_in_turn(parts), [part.name for part in parts if part.verdict.complaint]
        right = ", ".join(name for name in _RESULTS if name not in wrong) or "none"
        return (
            replace(verdict, complaint=f"{verdict.complaint}\nwrong: {', '.join(wrong)}; right: {right}")
            if wrong
            else verdict
        )

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        pairs = zip(tensors_of(first), tensors_of(second), strict=True)
        return sum(int((as_bits(mine) != as_bits(theirs)).sum()) for mine, theirs in pairs)

    def sampling(self, numerics: Numerics) -> Sampling:
        case, routes = self.case, int(self.routes.live.sum())
        # On wide data a few tokens outweigh the rest.
        sources = max(1, routes * min(case.D, case.I) / _KURTOSIS) if case.data == "normal" else None
        return Sampling(1 if self.wanted == "dgates" else max(case.D, 2 * case.I), sources)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        match self.wanted:
            case "dgates":
                yield from zero_pieces((~self.routes.live).flatten().nonzero().flatten(), 1)
                yield from (Piece(routes, each.dgates()) for routes, each in self._in_batches(numerics))
            case "dw1" | "dw2":
                yield from self._of_weights(numerics)
            case _:
                yield from self._of_tokens(numerics)

    def expert_pass(self, expert: int, routes: Tensor, numerics: Numerics) -> ExpertPass:
        """A hypothesis replaces this."""
        x, grad = (self.operands[name][routes // self.case.top_k].double() for name in ("x", "grad"))
        w1, w2 = self.operands["w1"][expert, self._rows_in_halves].double(), self.operands["w2"][expert].double()
        activation, fmt = Activation(self.case.activation, self.case.swiglu_limit), FORMAT_OF_DTYPE[self._dtype]
        return ExpertPass(x, grad, self.routes.gates_of(routes), w1, w2, activation, fmt, numerics, self.is_random)

    @property
    def is_random(self) -> bool:
        return True

    def doubled(self) -> Self:
        raise UsageError("a layer is not linear")

    def baseline(self) -> Baseline:
        groups = Groups.of(self.routes)
        x, w1, w2 = (self.operands[name].bfloat16().requires_grad_() for name in ("x", "w1", "w2"))
        tokens, gates = groups.routes // self.case.top_k, groups.gates(self.routes).requires_grad_()
        grad = self.operands["grad"].bfloat16()

        def run() -> object:
            with torch.enable_grad():
                g, u = groups.multiply(x[tokens], w1.mT).chunk(2, 1)
                y = groups.multiply(torch.nn.functional.silu(g) * u, w2.mT)
                return torch.autograd.grad(
                    torch.zeros_like(x).index_add(0, tokens, y * gates), (x, w1, w2, gates), grad
                )

        return Baseline("autograd through a gather, bf16 _grouped_mm, eager silu and index_add", run)

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        return backward_faults(self)

    @property
    def _dtype(self) -> torch.dtype:
        return FLOAT_DTYPES[self.case.dtype]

    @property
    def _rows_in_halves(self) -> Tensor:
        """The rows of w1 with those of the gate first."""
        rows = torch.arange(2 * self.case.I, device=self.device)
        return rows.view(-1, 2).T.flatten() if self.conventions.gate_and_up == "alternating" else rows

    def _in_batches(self, numerics: Numerics) -> Iterator[tuple[Tensor, ExpertPass]]:
        for expert, routes in routes_by_expert(self.routes.topk_ids, self.case.E):
            for some in routes.split(rows_per_piece(max(self.case.D, 2 * self.case.I))):
                yield some, self.expert_pass(expert, some, numerics)

    def _of_weights(self, numerics: Numerics) -> Iterator[Piece]:
        experts, height, width = self.result.shape
        rows = self._rows_in_halves if self.wanted == "dw1" else torch.arange(height, device=self.device)
        for expert, routes in routes_by_expert(self.routes.topk_ids, experts):
            each = self.expert_pass(expert, routes, numerics)
            yield Piece(expert * height + rows, each.dw1() if self.wanted == "dw1" else each.dw2())
        is_idle = ~torch.isin(torch.arange(experts, device=self.device), self.routes.topk_ids)
        yield from zero_pieces(is_idle.repeat_interleave(height).nonzero().flatten(), width)

    def _of_tokens(self, numerics: Numerics) -> Iterator[Piece]:
        case, fmt = self.case, FORMAT_OF_DTYPE[self._dtype]

        def addends_in(columns: slice) -> Iterator[Addends]:
            for routes, each in self._in_batches(numerics):
                row: Estimate = (each.dx() if self.wanted == "dx" else each.out()).columns(columns)
                # Each route is part of up to top_k sums in the output's dtype.
                row = row.rounded(case.top_k * numerics.accumulates_in_output, fmt)
                yield Addends(routes, row, row.largest, row.value**2)

        adding = Adding(IEEE, case.top_k, 0, fmt, self.quantum.double().expand(case.D), routes_are_sums=False)
        for piece in summed_by_token(self.routes, case.D, addends_in, adding):
            yield replace(piece, estimate=piece.estimate.likely()) if piece.estimate and self.is_random else piece


PROBLEM = BackwardProblem
