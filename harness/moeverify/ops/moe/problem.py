"""What a layer's kernel gets, and what it may return.

The layer is three steps: quantising `x` to `a`, stage 1 from `a` to `h`, and stage 2 from `h` to the output. Each is
posed as a problem of that step's own op. A kernel that also returns `a` and `h` is judged step by step, each on the
kernel's own input to it, so the bounds are as tight as a stage's. An output alone is judged end to end, by bounds that
allow for every `h` that stage 1 may have made.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.errors import UsageError
from moeverify.formats import FORMATS, MX_BLOCK
from moeverify.formats.mx import SCALE_DTYPES
from moeverify.formats.operand import torch_dtypes
from moeverify.formats.quantizer import Quantizer
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, varied
from moeverify.ops.moe import MoeCase
from moeverify.ops.moe.draws import draw_layer
from moeverify.ops.moe.faults import layer_faults
from moeverify.ops.moe.second_stage import SecondStage, UncertainSecondStage
from moeverify.ops.problem import Baseline, Expected, Problem
from moeverify.ops.quantize import QuantizeCase
from moeverify.ops.quantize.problem import QuantizeProblem
from moeverify.ops.stage1 import ACTIVATION_FIELDS
from moeverify.ops.stage1.problem import Stage1Problem
from moeverify.oracle.estimate import Estimate
from moeverify.oracle.expectation import PIECE_ELEMENTS, Piece, rows_per_piece, zero_pieces
from moeverify.oracle.judge import Judgement, judge
from moeverify.oracle.output import Array, Arrays, ArraysForm, Output, OutputForm, tensors_of
from moeverify.oracle.requantized import requantized
from moeverify.oracle.summation import Numerics
from moeverify.outcome import Accuracy
from moeverify.routing.routes import Routes, draw_routes
from moeverify_references import Activation
from moeverify_references.formats import FORMAT_OF_DTYPE
from moeverify_references.layer import layer

# Every expert is visited again for each batch of tokens, so batches are much larger than pieces.
_BATCH_ELEMENTS = 8 * PIECE_ELEMENTS


@dataclass(frozen=True)
class _JudgedStep:
    name: str
    problem: Problem[Any]
    output: Output
    verdict: Judgement


@dataclass(frozen=True, eq=False)
class MoeProblem(Problem[MoeCase]):
    """Its quantum is that of stage 1."""

    fp8: torch.dtype

    @classmethod
    def draw(cls, case: MoeCase, draws: Draws, fp8: torch.dtype) -> Self:
        routes = draw_routes(case, draws)
        return cls(case, routes, *draw_layer(case, routes, draws), fp8)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        x = arguments.tensor("x", (None, None), torch.bfloat16)
        if not x.isfinite().all():
            raise UsageError("x holds NaN or Inf, for which the layer's result is not specified")
        w1 = arguments.tensor("w1", (None, None, x.shape[1] // 2), *torch_dtypes(FORMATS["mxfp4"].dtypes))
        if w1.shape[1] % 2:
            raise UsageError(f"w1 has {w1.shape[1]} rows for each expert, which cannot be halved into gate and up")
        if not arguments.has_gates:
            raise UsageError("the gates are missing: give topk_weights or sorted_weights")
        case = arguments.case(MoeCase, T=len(x), E=len(w1), top_k=arguments.top_k(), D=x.shape[1], I=w1.shape[1] // 2)
        operands, quantum = arguments.operands(case), x.new_zeros(2 * case.I, dtype=torch.float64)
        return cls(case, arguments.routes(case), operands, quantum, arguments.fp8())

    def arguments(self) -> dict[str, Any]:
        biases = {name: self.operands.get(name) for name in ("bias1", "bias2")}
        return {**super().arguments(), **biases, "fnuz": self.fp8 == torch.float8_e4m3fnuz}

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        """A kernel that does not name `intermediates` may return either form."""
        case, told = self.case, "intermediates" in parameters
        if told and not case.intermediates:
            return super().logical_form(parameters)
        arrays = [Array("out", self.result.shape, (torch.bfloat16,))]
        for name, stage in (("a", case.stage1()), ("h", case.stage2())):
            values, scales = FORMATS["mxfp8"].shapes(stage.slots[0].shape)
            arrays += [Array(name, values, (self.fp8,)), Array(f"{name}_scale", scales, SCALE_DTYPES)]
        return ArraysForm(self.result.axes, self.device, None if told else torch.bfloat16, arrays=arrays)

    def doubled(self) -> Self:
        bias = {"bias2": self.operands["bias2"] * 2} if self.case.bias2 else {}
        return self.with_tensors({**self.operand("w2").times(self.quantum.new_full((1, 1), 2)).tensors, **bias})

    def baseline(self) -> Baseline:
        case = self.case
        h = torch.zeros((case.T, case.top_k, case.I), dtype=torch.uint8, device=self.device)
        first = self.first_stage(*self.quantizing().reference()).baseline()
        second = self.second_stage(h, h[..., ::MX_BLOCK].clone()).baseline()
        return Baseline(f"for each stage, {first.description}", lambda: (first.run(), second.run()))

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        return layer_faults(self)

    # The steps. A hypothesis replaces one of these.

    def quantizing(self) -> QuantizeProblem:
        return QuantizeProblem.of_input(QuantizeCase(T=self.case.T, K=self.case.D), self.operands["x"], self.fp8)

    def first_stage(self, a: Tensor, a_scale: Tensor) -> Stage1Problem:
        return Stage1Problem(self.case.stage1(), self._needed_routes(), self._of_stage("1", a, a_scale), self.quantum)

    def requantizer(self) -> Quantizer:
        return Quantizer(FORMAT_OF_DTYPE[self.fp8], MX_BLOCK)

    def second_stage(self, h: Tensor, h_scale: Tensor) -> SecondStage:
        operands, quantum = self._of_stage("2", h, h_scale), self.quantum.new_zeros(self.case.D)
        return SecondStage(self.case.stage2(), self.routes, operands, quantum)

    def _of_stage(self, number: str, a: Tensor, a_scale: Tensor) -> dict[str, Tensor]:
        """The layer's operands carry their stage's number, as w1_scale does."""
        own = {name.replace(number, ""): tensor for name, tensor in self.operands.items() if number in name}
        return {"a": a.view(self.fp8), "a_scale": a_scale, **own}

    def _needed_routes(self) -> Routes:
        """A kernel may leave out a route whose gate will be zero in stage 2."""
        return self.routes.contributing(not self.case.doweight_stage1)

    # Judging.

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Judgement:
        if isinstance(output, Arrays):
            verdict = self._judged_by_step(output, numerics)
        else:
            verdict = super().judge(output, form, expected, numerics)
            if verdict.blind:  # On long sums the intervals admit zeros, but the RMS limit may still not.
                zeros = Output(torch.zeros_like(output.values))
                verdict = replace(verdict, blind=not super().judge(zeros, form, expected, numerics).complaint)
        error, loss = self._error_and_loss(output.values)
        return replace(verdict, accuracy=replace(verdict.accuracy, relative_l2=error, quantization_loss=loss))

    def correlated_elements(self, numerics: Numerics) -> int:
        """Whichever codes stage 1 chose, the columns' errors are independent, because their weights' signs are."""
        return max(1, self.case.T)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        """End to end."""
        is_served = self._needed_routes().live.any(1)
        yield from zero_pieces((~is_served).nonzero().flatten(), self.case.D)
        for tokens in self._in_batches(is_served):
            for stage in self.of_tokens(tokens)._second_stages(numerics):
                # Each stage expects zeros for the other's tokens.
                pieces = (piece for piece in stage.expected(numerics) if piece.estimate is not None)
                yield from (replace(piece, rows=tokens[piece.rows]) for piece in pieces)

    def _second_stages(self, numerics: Numerics) -> tuple[SecondStage, UncertainSecondStage]:
        """Stage 2 for the tokens whose `h` has only one permitted value, and for the others."""
        case, width = self.case, self.case.I - self.case.inter_dim_pad
        zeros = partial(torch.zeros, dtype=torch.uint8, device=self.device)
        h, h_scale = zeros((case.routes, case.I)), zeros((case.routes, case.I // MX_BLOCK))
        reach, likely_reach = self.quantum.new_zeros((2, case.routes, width))
        for piece in self.first_stage(*self.quantizing().reference()).expected(numerics):
            assert piece.estimate is not None
            found = requantized(piece.estimate, self.requantizer())
            h[piece.rows, :width], h_scale[piece.rows, : width // MX_BLOCK] = found.codes, found.scales
            reach[piece.rows], likely_reach[piece.rows] = found.reach, found.likely_reach
        stage = self.second_stage(*(rows.unflatten(0, (case.T, case.top_k)) for rows in (h, h_scale)))
        is_uncertain = (reach != 0).reshape(case.T, -1).any(1, keepdim=True)
        known = replace(stage, routes=stage.routes.without(is_uncertain)).with_found_quantum()
        others = stage.routes.without(~is_uncertain)
        return known, UncertainSecondStage(stage.case, others, stage.operands, stage.quantum, reach, likely_reach)

    def step_at_fault(self, output: Output, numerics: Numerics) -> tuple[Problem[Any], Output] | None:
        steps = self._steps(output, numerics) if isinstance(output, Arrays) else ()
        return next(((step.problem, step.output) for step in steps if step.verdict.complaint), None)

    def _judged_by_step(self, output: Output, numerics: Numerics) -> Judgement:
        verdicts = []
        for step in self._steps(output, numerics):
            if complaint := step.verdict.complaint:
                return replace(step.verdict, complaint=f"{step.name} is at fault\n{complaint}")
            verdicts.append(step.verdict)
        accuracy = reduce(Accuracy.worse, (verdict.accuracy for verdict in verdicts))
        return Judgement(accuracy, None, any(verdict.blind for verdict in verdicts))

    def _steps(self, output: Output, numerics: Numerics) -> Iterator[_JudgedStep]:
        def judged(name: str, stage: Problem[Any], result: Output) -> _JudgedStep:
            # A stage's errors are independent only if the layer's are.
            stage = stage if self.is_random else varied(stage, is_random=False)
            verdict = stage.judge(result, stage.output_form(()), partial(stage.expected, numerics), numerics)
            return _JudgedStep(name, stage, result, verdict)

        out, a, a_scale, h, h_scale = tensors_of(output)
        verdict = judge_input(self.operands["x"], self._needed_routes(), Output(a, a_scale))
        quantized = Arrays.of({"values": a, "scales": a_scale})
        yield _JudgedStep("quantising the input", self.quantizing(), quantized, verdict)
        yield judged("stage 1 (gate and up)", self.first_stage(a, a_scale), Output(h, h_scale))
        yield judged("stage 2 (down)", self.second_stage(h, h_scale).with_found_quantum(), Output(out))

    def _error_and_loss(self, out: Tensor) -> tuple[float, float]:
        """Relative L2 of the output against the reference, and of that against the one that quantises nothing."""
        squares = self.quantum.new_zeros(4)
        for tokens in self._in_batches(self.routes.live.any(1)):
            quantized, ideal = (self.of_tokens(tokens)._reference(fp8) for fp8 in (self.fp8, None))
            terms = (out[tokens] - quantized, quantized, quantized - ideal, ideal)
            squares += torch.stack([term.nan_to_num(0, 0, 0).square().sum() for term in terms])
        error, reference, loss, ideal_reference = squares.tolist()
        return math.sqrt(error / (reference or math.inf)), math.sqrt(loss / (ideal_reference or math.inf))

    def _reference(self, fp8: torch.dtype | None) -> Tensor:
        case, w1, w2 = self.case, self.operand("w1"), self.operand("w2")
        return layer(
            self.operands["x"],
            lambda expert: (w1.of_expert(expert).decode(), w2.of_expert(expert).decode()),
            (case.E, case.D),
            self.routes.topk_ids,
            self.routes.topk_weights,
            Activation(*(getattr(case, name) for name in ACTIVATION_FIELDS)),
            (self.operands.get("bias1"), self.operands.get("bias2")),
            case.doweight_stage1,
            fp8,
        )

    def _in_batches(self, chosen: Tensor) -> tuple[Tensor, ...]:
        tokens, per_token = chosen.nonzero().flatten(), max(self.case.D, self.case.top_k * self.case.I)
        return tokens.split(max(1, _BATCH_ELEMENTS // per_token)) if len(tokens) else ()


def judge_input(x: Tensor, routes: Routes, quantized: Output) -> Judgement:
    """By decoded value and scale rule, as stage 1's output is. A token with no route need not be quantised."""

    def pieces() -> Iterator[Piece]:
        tokens = routes.live.any(1).nonzero().flatten()
        for rows in tokens.split(rows_per_piece(x.shape[1])) if len(tokens) else ():
            yield Piece(rows, Estimate.exactly(x[rows].to(torch.float64)))

    form = OutputForm({"token": len(x), "d": x.shape[1]}, x.device, None, quantized.values.dtype)
    return judge(quantized, form, pieces(), None)


PROBLEM = MoeProblem
