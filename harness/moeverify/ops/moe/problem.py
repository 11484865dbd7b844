"""What a layer's kernel gets, and what it may return.

An output alone is judged end to end. With its intermediates, each step is judged on the kernel's own input to it.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.errors import UsageError
from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes, draw_routes
from moeverify.ops.arrays import Array, Arrays, ArraysForm, tensors_of
from moeverify.ops.hypothesis import varied
from moeverify.ops.moe import MoeCase
from moeverify.ops.moe.operands import draw_layer
from moeverify.ops.moe.requantizing import requantized
from moeverify.ops.moe.second_stage import SecondStage, UncertainSecondStage
from moeverify.ops.moe.steps import Step, judge_input
from moeverify.ops.problem import Baseline, Expected, Problem
from moeverify.ops.quantize import QuantizeCase
from moeverify.ops.quantize.problem import SCALE_DTYPES, QuantizeProblem, given_fp8
from moeverify.ops.stage1.problem import Stage1Problem
from moeverify.outcome import Accuracy
from moeverify.verdict.allowed import BY_CONTRACT, Storing
from moeverify.verdict.expectation import PIECE_ELEMENTS, Piece, zero_pieces
from moeverify.verdict.judge import Verdict
from moeverify.verdict.output import Output, OutputForm
from moeverify.verdict.summation import Numerics
from moeverify_references import moe
from moeverify_references.formats import FORMAT_OF_DTYPE
from moeverify_references.mx import BLOCK

# Every expert is visited again for each batch of tokens, so batches are much larger than pieces.
_BATCH_ELEMENTS = 8 * PIECE_ELEMENTS


@dataclass(frozen=True, eq=False)
class MoeProblem(Problem[MoeCase]):
    """Its quantum is that of stage 1."""

    token_operands = ("x",)

    fp8: torch.dtype

    @classmethod
    def draw(cls, case: MoeCase, draws: Draws, fp8: torch.dtype) -> Self:
        routes = draw_routes(case, draws)
        return cls(case, routes, *draw_layer(case, routes, draws), fp8)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        def as_bytes(name: str, *shape: int | None) -> Tensor:
            dtypes = SCALE_DTYPES if name.endswith("scale") else (torch.uint8, torch.float4_e2m1fn_x2)
            return arguments.tensor(name, shape, *dtypes).view(torch.uint8)

        x = arguments.tensor("x", (None, None), torch.bfloat16)
        if not x.isfinite().all():
            raise UsageError("x holds NaN or Inf, for which the layer's result is not specified")
        w1 = as_bytes("w1", None, None, x.shape[1] // 2)
        if w1.shape[1] % 2:
            raise UsageError(f"w1 has {w1.shape[1]} rows for each expert, which cannot be halved into gate and up")
        if not arguments.has_gates:
            raise UsageError("the gates are missing: give topk_weights or sorted_weights")
        case = arguments.case(MoeCase, T=len(x), E=len(w1), top_k=arguments.top_k(), D=x.shape[1], I=w1.shape[1] // 2)
        operands = {
            "x": x,
            "w1": w1,
            "w1_scale": as_bytes("w1_scale", case.E, 2 * case.I, case.D // BLOCK),
            "w2": as_bytes("w2", case.E, case.D, case.I // 2),
            "w2_scale": as_bytes("w2_scale", case.E, case.D, case.I // BLOCK),
        }
        for name, width in (("bias1", 2 * case.I), ("bias2", case.D)):
            if getattr(case, name):
                operands[name] = arguments.tensor(name, (case.E, width), torch.float32)
        quantum = x.new_zeros(2 * case.I, dtype=torch.float64)
        return cls(case, arguments.routes(case), operands, quantum, given_fp8(arguments))

    def arguments(self) -> dict[str, Any]:
        biases = {name: self.operands.get(name) for name in ("bias1", "bias2")}
        return {**super().arguments(), **biases, "fnuz": self.fp8 == torch.float8_e4m3fnuz}

    def unread(self) -> dict[str, Tensor]:
        """The columns of W2 that meet the padding."""
        width = self.case.I - self.case.inter_dim_pad
        columns = {name: self.operands[name].shape[-1] for name in ("w2", "w2_scale")}
        return {name: torch.arange(n, device=self.device) * self.case.I >= n * width for name, n in columns.items()}

    def output_form(self, parameters: Collection[str]) -> OutputForm:
        """A kernel that does not name `intermediates` may return either form."""
        case, told = self.case, "intermediates" in parameters
        axes = {"token": case.T, "d": case.D}
        if told and not case.intermediates:
            return OutputForm(axes, self.device, torch.bfloat16)
        arrays = [Array("out", (case.T, case.D), (torch.bfloat16,))]
        for name, rows, width in (("a", (case.T,), case.D), ("h", (case.T, case.top_k), case.I)):
            arrays += [Array(name, (*rows, width), (self.fp8,))]
            arrays += [Array(f"{name}_scale", (*rows, width // BLOCK), SCALE_DTYPES)]
        return ArraysForm(axes, self.device, None if told else torch.bfloat16, arrays=arrays)

    def doubled(self) -> Self:
        operands = {**self.operands, "w2_scale": self.operands["w2_scale"] + 1}
        if self.case.bias2:
            operands["bias2"] = operands["bias2"] * 2
        return replace(self, operands=operands)

    def correlated_elements(self, numerics: Numerics) -> int:
        """Whichever codes stage 1 chose, the columns' errors are independent, because their weights' signs are."""
        return max(1, self.case.T)

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Verdict:
        if isinstance(output, Arrays):
            verdict = self._judged_by_step(output, numerics)
        else:
            verdict = super().judge(output, form, expected, numerics)
            if verdict.blind:  # On long sums the intervals admit zeros, but the RMS limit may still not.
                zeros = Output(torch.zeros_like(output.values))
                verdict = replace(verdict, blind=not super().judge(zeros, form, expected, numerics).complaint)
        error, loss = self._error_and_loss(output.values)
        return replace(verdict, accuracy=replace(verdict.accuracy, relative_l2=error, quantization_loss=loss))

    def step_at_fault(self, output: Output, numerics: Numerics) -> tuple[Problem[Any], Output] | None:
        steps = self._steps(output, numerics) if isinstance(output, Arrays) else ()
        return next(((step.problem, step.output) for step in steps if step.verdict.complaint), None)

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        is_served = self._live_routes().live.any(1)
        yield from zero_pieces((~is_served).nonzero().flatten(), self.case.D)
        for tokens in self._in_batches(is_served):
            for second, is_its_own in self.of_tokens(tokens)._second_stages(numerics):
                ids = second.routes.topk_ids.masked_fill(~is_its_own[:, None], -1)
                for piece in replace(second, routes=replace(second.routes, topk_ids=ids)).expected(numerics):
                    if piece.estimate is not None:
                        yield replace(piece, rows=tokens[piece.rows])

    def quantizing(self) -> QuantizeProblem:
        return QuantizeProblem.of_input(QuantizeCase(T=self.case.T, K=self.case.D), self.operands["x"], self.fp8)

    def requantization(self) -> Storing:
        return BY_CONTRACT

    def first_stage(self, a: Tensor, a_scale: Tensor) -> Stage1Problem:
        return Stage1Problem(self.case.stage1(), self._live_routes(), self._of_stage(1, a, a_scale), self.quantum)

    def second_stage(self, h: Tensor, h_scale: Tensor) -> SecondStage:
        operands, quantum = self._of_stage(2, h, h_scale), self.quantum.new_zeros(self.case.D)
        return SecondStage(self.case.stage2(), self.routes, operands, quantum)

    def baseline(self) -> Baseline:
        case = self.case
        h = self.operands["w2"].new_zeros((case.T, case.top_k, case.I))
        stages = (self.first_stage(*self.quantizing().reference()), self.second_stage(h, h[..., ::BLOCK].clone()))
        first, second = (stage.baseline() for stage in stages)
        return Baseline(f"for each stage, {first.description}", lambda: (first.run(), second.run()))

    def _of_stage(self, stage: int, a: Tensor, a_scale: Tensor) -> dict[str, Tensor]:
        names = {"w": f"w{stage}", "w_scale": f"w{stage}_scale", "bias": f"bias{stage}"}
        own = {name: self.operands[ours] for name, ours in names.items() if ours in self.operands}
        return {"a": a.view(self.fp8), "a_scale": a_scale, **own}

    def _live_routes(self) -> Routes:
        """A kernel may leave out a route whose gate will be zero in stage 2."""
        return self.routes.contributing(not self.case.doweight_stage1)

    def _in_batches(self, chosen: Tensor) -> tuple[Tensor, ...]:
        tokens, per_token = chosen.nonzero().flatten(), max(self.case.D, self.case.top_k * self.case.I)
        return tokens.split(max(1, _BATCH_ELEMENTS // per_token)) if len(tokens) else ()

    def _second_stages(self, numerics: Numerics) -> Iterator[tuple[Problem[Any], Tensor]]:
        """Stage 2 for the tokens whose activations have one permitted value each, and for the others."""
        case, width = self.case, self.case.I - self.case.inter_dim_pad
        h, h_scale = (self.operands["w2"].new_zeros((case.routes, size)) for size in (case.I, case.I // BLOCK))
        reach, likely_reach = self.quantum.new_zeros((2, case.routes, width))
        for piece in self.first_stage(*self.quantizing().reference()).expected(numerics):
            assert piece.estimate is not None
            found = requantized(piece.estimate, FORMAT_OF_DTYPE[self.fp8], self.requantization())
            h[piece.rows, :width], h_scale[piece.rows, : width // BLOCK] = found.codes, found.scales
            reach[piece.rows], likely_reach[piece.rows] = found.reach, found.likely_reach
        second = self.second_stage(*(rows.unflatten(0, (case.T, case.top_k)) for rows in (h, h_scale)))
        is_uncertain = (reach != 0).reshape(case.T, -1).any(1)
        known = replace(second.routes, topk_ids=second.routes.topk_ids.masked_fill(is_uncertain[:, None], -1))
        yield replace(second, routes=known).with_found_quantum(), ~is_uncertain
        yield UncertainSecondStage(**vars(second), reach=reach, likely_reach=likely_reach), is_uncertain

    def _steps(self, output: Output, numerics: Numerics) -> Iterator[Step]:
        out, a, a_scale, h, h_scale = tensors_of(output)
        verdict = judge_input(self.operands["x"], self._live_routes(), Output(a, a_scale))
        yield Step("quantising the input", verdict, Arrays.of({"values": a, "scales": a_scale}), self.quantizing())
        yield Step.of_stage(
            "stage 1 (gate and up)", self._alike(self.first_stage(a, a_scale)), Output(h, h_scale), numerics
        )
        second = self.second_stage(h, h_scale).with_found_quantum()
        yield Step.of_stage("stage 2 (down)", self._alike(second), Output(out), numerics)

    def _alike(self, stage: Problem[Any]) -> Problem[Any]:
        """A stage's errors are independent only if the layer's are."""
        return stage if self.is_random else varied(stage, is_random=False)

    def _judged_by_step(self, output: Output, numerics: Numerics) -> Verdict:
        verdicts = []
        for step in self._steps(output, numerics):
            if complaint := step.verdict.complaint:
                return replace(step.verdict, complaint=f"{step.name} is at fault\n{complaint}")
            verdicts.append(step.verdict)
        accuracy = reduce(Accuracy.worse, (verdict.accuracy for verdict in verdicts))
        return Verdict(accuracy, None, any(verdict.blind for verdict in verdicts))

    def _error_and_loss(self, out: Tensor) -> tuple[float, float]:
        """Relative L2 of the output against the reference, and of that against the one that quantises nothing."""
        squares = self.quantum.new_zeros(4)
        for tokens in self._in_batches(self.routes.live.any(1)):
            some = self.of_tokens(tokens)
            arguments = {**some.arguments(), "topk_ids": some.routes.topk_ids, "topk_weights": some.routes.topk_weights}
            del arguments["intermediates"], arguments["fnuz"]
            quantized, ideal = (moe(**arguments, fp8_dtype=fp8) for fp8 in (self.fp8, None))
            terms = (out[tokens] - quantized, quantized, quantized - ideal, ideal)
            squares += torch.stack([term.nan_to_num(0, 0, 0).square().sum() for term in terms])
        error, reference, loss, ideal_reference = squares.tolist()
        return math.sqrt(error / (reference or math.inf)), math.sqrt(loss / (ideal_reference or math.inf))


PROBLEM = MoeProblem
