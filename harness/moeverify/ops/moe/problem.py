"""What a layer's kernel gets, and what it may return.

The layer is three steps: quantising `x` to `a`, stage 1 from `a` to `h`, and stage 2 from `h` to the output. Each is
posed as a problem of that step's own op. A kernel that also returns `a` and `h` is judged step by step, each on the
kernel's own input to it, so the bounds are as tight as a stage's. An output alone is judged end to end, by bounds that
allow for every `h` that stage 1 may have made.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.conventions import OF_QUANTIZERS, OF_ROUTING, Conventions
from moeverify.errors import UsageError
from moeverify.formats import format_named
from moeverify.formats.amax_quantizer import AmaxQuantizer, quantizer_for
from moeverify.formats.operand import FLOAT_DTYPES, torch_dtypes, values_dtype
from moeverify.formats.quantizer import Quantizer
from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, varied
from moeverify.ops.moe import OPERAND_ARGUMENTS, MoeCase
from moeverify.ops.moe.draws import draw_layer
from moeverify.ops.moe.faults import layer_faults
from moeverify.ops.moe.stages import FirstStage, SecondStage
from moeverify.ops.problem import Baseline, Expected, Part, Problem
from moeverify.ops.quantize import QuantizeCase
from moeverify.ops.quantize.problem import QuantizeProblem
from moeverify.ops.stage1 import ACTIVATION_FIELDS, is_requantizable
from moeverify.ops.stage1.problem import Stage1Problem
from moeverify.ops.stage2 import Stage2Case
from moeverify.oracle.estimate import LIKELY_DEVIATIONS, Estimate
from moeverify.oracle.expectation import PIECE_ELEMENTS, Piece, rows_per_piece, zero_pieces
from moeverify.oracle.judge import Judgement, judge
from moeverify.oracle.output import Array, Arrays, ArraysForm, Output, OutputForm, tensors_of
from moeverify.oracle.requantized import Doubt, requantized
from moeverify.oracle.statistics import Sampling, effective_count
from moeverify.oracle.summation import Numerics
from moeverify.product import A8W4
from moeverify.routing.routes import Routes, draw_routes
from moeverify_references import Activation
from moeverify_references.formats import BF16
from moeverify_references.layer import layer

# Every expert is visited again for each batch of tokens, so batches are much larger than pieces.
_BATCH_ELEMENTS = 8 * PIECE_ELEMENTS
_SAMPLED_TOKENS = 16

# A stage's activations: their values, and their scales if they have any.
Activations = Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class MoeProblem(Problem[MoeCase]):
    """Its quantum is that of stage 1."""

    fp8: torch.dtype

    @classmethod
    def draw(cls, case: MoeCase, draws: Draws, fp8: torch.dtype) -> Self:
        routes = draw_routes(case, draws)
        return cls(case, routes, *draw_layer(case, routes, draws, fp8), fp8)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        x = arguments.tensor("x", (None, None), *FLOAT_DTYPES.values())
        if not x.isfinite().all():
            raise UsageError("x holds NaN or Inf, for which the layer's result is not specified")
        formats, glu = arguments.formats("x", "w1"), arguments.get("glu") in (None, True)
        if formats["w_format"] == A8W4[1] and not arguments.get("a_format"):
            formats["a_format"] = A8W4[0]
        experts, outputs, _ = arguments.shape("w1", formats["w_format"], 3)
        if glu and outputs % 2:
            raise UsageError(f"w1 has {outputs} rows for each expert, which cannot be halved into gate and up")
        if not arguments.has_gates:
            raise UsageError("the gates are missing: give topk_weights or sorted_weights")
        arguments = arguments.with_local_ids(experts)
        sizes = {"T": len(x), "E": experts, "top_k": arguments.top_k(), "D": x.shape[1], "I": outputs // (1 + glu)}
        case = arguments.case(MoeCase, **sizes, **formats)
        operands, quantum = arguments.operands(case), x.new_zeros(outputs, dtype=torch.float64)
        return cls(case, arguments.routes(case), operands, quantum, arguments.fp8())

    def arguments(self) -> dict[str, Any]:
        tensors = {name: self.operands.get(name) for name in OPERAND_ARGUMENTS}
        return {**super().arguments(), **tensors, "fnuz": self.fp8 == torch.float8_e4m3fnuz}

    @property
    def contributing(self) -> Routes:
        """A kernel may leave out a route whose gate will be zero in stage 2."""
        is_bias_ungated = self.case.bias2 and self.conventions.bias_at == "after_gate"
        return self.routes.contributing(not (self.case.doweight_stage1 or is_bias_ungated))

    def logical_form(self, parameters: Collection[str]) -> OutputForm:
        """A kernel that does not name `intermediates` may return either form."""
        case, told = self.case, "intermediates" in parameters
        if not is_requantizable(case.a_format) or (told and not case.intermediates):
            return super().logical_form(parameters)
        fmt, arrays = format_named(case.a_format), [Array("out", self.result.shape, (self.result_dtype,))]
        for name, stage in (("a", case.stage1()), ("h", case.stage2())):
            values, scales = fmt.shapes(stage.slots[0].shape)
            arrays.append(Array(name, values, (values_dtype(fmt, self.fp8),)))
            arrays.append(Array(f"{name}_scale", scales, torch_dtypes(fmt.scale_dtypes)))
        return ArraysForm(self.result.axes, self.device, None if told else self.result_dtype, arrays=arrays)

    def additions_to_output(self, numerics: Numerics, terms: int) -> int:
        return self.case.top_k if numerics.accumulates_in_output else 0

    def doubled(self) -> Self:
        bias = {"bias2": self.operands["bias2"] * 2} if self.case.bias2 else {}
        return self.with_tensors({**self.operand("w2").times(self.quantum.new_full((1, 1), 2)).tensors, **bias})

    def baseline(self) -> Baseline:
        first = self.first_stage(self._quantized_input()).baseline()
        second = self.second_stage(self._zeros(self.case.stage2())).baseline()
        return Baseline(f"for each stage, {first.description}", lambda: (first.run(), second.run()))

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        return layer_faults(self)

    # The steps. A hypothesis replaces one of these.

    def input_quantizer(self) -> Quantizer:
        return quantizer_for(self.case.a_format, self.fp8, self.case.D, self.conventions)

    def first_stage(self, a: Activations) -> Stage1Problem:
        case, fmt = self.case.stage1(), format_named(self.case.a_format)
        # Only MX's own rule keeps every element a multiple of what divided it.
        keeps_quantum = not fmt.is_quantized or (fmt.is_mx and not self.conventions.scales_follow)
        kind = Stage1Problem if case.formats == A8W4 else FirstStage
        operands, quantum = self._of_stage("1", a), self.quantum * keeps_quantum
        return kind(case, self.contributing, operands, quantum, conventions=self._stage_conventions)

    def requantizer(self) -> Quantizer:
        return quantizer_for(self.case.a_format, self.fp8, self.case.I - self.case.inter_dim_pad, self.conventions)

    def second_stage(self, h: Activations) -> SecondStage:
        operands, quantum = self._of_stage("2", h), self.quantum.new_zeros(self.case.D)
        return SecondStage(self.case.stage2(), self.routes, operands, quantum, conventions=self._stage_conventions)

    def _of_stage(self, number: str, a: Activations) -> dict[str, Tensor]:
        """The layer's operands carry their stage's number, as w1_scale does."""
        own = {name.replace(number, ""): tensor for name, tensor in self.operands.items() if number in name}
        return dict(zip(("a", "a_scale"), a, strict=False)) | own

    @property
    def _stage_conventions(self) -> Conventions:
        return replace(self.conventions, out_holds=None, leaves_unwritten=False)

    def _quantized_input(self, quantizer: Quantizer | None = None) -> Activations:
        quantizer = (quantizer or self.input_quantizer()).saturating()
        slabs = [quantizer.nearest(x.double())[:2] for x in self.operands["x"].split(rows_per_piece(self.case.D))]
        return [torch.cat(parts) for parts in zip(*slabs, strict=True) if parts[0] is not None]

    def _zeros(self, stage: Stage2Case) -> Activations:
        """With scales for each row, even where one serves them all."""
        fmt, (*rows, width) = format_named(stage.a_format), stage.slots[0].shape
        dtypes = (values_dtype(fmt, self.fp8), *torch_dtypes(fmt.scale_dtypes[:1]))
        shapes = ((*rows, shape[-1]) for shape in fmt.shapes((*rows, width)))
        return [
            torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in zip(shapes, dtypes, strict=True)
        ]

    # Judging.

    def judge(self, output: Output, form: OutputForm, expected: Expected, numerics: Numerics) -> Judgement:
        verdict = super().judge(output, form, expected, numerics)
        if not self._has_plain_reference:
            return verdict
        error, loss = self._error_and_loss(output.values)
        return replace(verdict, accuracy=replace(verdict.accuracy, relative_l2=error, quantization_loss=loss))

    def sampling(self, numerics: Numerics) -> Sampling:
        """Whichever codes stage 1 chose, the columns' errors are independent, because their weights' signs are.

        Along the output itself, the errors are those of `h` along `h`. A few tokens show what those may be.
        """
        tokens = self.contributing.live.any(1).nonzero().flatten()
        if not len(tokens):
            return Sampling()
        some, quantizer = self.of_tokens(tokens[:_SAMPLED_TOKENS]), self.requantizer()
        pieces = list(some._first_stage_outputs(numerics, self.input_quantizer(), some.contributing))
        h = Estimate.joined([estimate for _, estimate in pieces], axis=0)
        gates = 1 if self.case.doweight_stage1 else some.routes.gates_of(torch.cat([rows for rows, _ in pieces]))
        # The noise counts each code that 7 deviations could change. About as many do change as one deviation could.
        could, do = (
            requantized(replace(h, noise=h.noise / share), quantizer)[2].likely_reach.square().sum()
            for share in (1, LIKELY_DEVIATIONS)
        )
        sources = (
            effective_count(gates * h.value) * len(tokens) / some.case.T * float((could / do).nan_to_num(1).clamp(1, 4))
        )
        return Sampling(self.case.T, sources, float(((gates * h.drift).norm() / (gates * h.value).norm()).nan_to_num()))

    def expected(self, numerics: Numerics) -> Iterator[Piece]:
        """End to end."""
        is_served = self.contributing.live.any(1)
        yield from zero_pieces((~is_served).nonzero().flatten(), self.case.D)
        quantizers = self._quantizers(numerics)
        for tokens in self._in_batches(is_served):
            for stage in self.of_tokens(tokens)._second_stages(numerics, *quantizers):
                # Each stage expects zeros for the other's tokens.
                pieces = (piece for piece in stage.expected(numerics) if piece.estimate is not None)
                yield from (replace(piece, rows=tokens[piece.rows]) for piece in pieces)

    def _quantizers(self, numerics: Numerics) -> tuple[Quantizer, Quantizer]:
        """Those of `x` and of `h`. Where one scale serves a whole tensor, they are told its largest magnitude."""
        of_x, of_h = self.input_quantizer(), self.requantizer()
        if format_named(self.case.a_format).block[0] is not None or not self.routes.live.any():
            return of_x, of_h
        assert isinstance(of_x, AmaxQuantizer)
        assert isinstance(of_h, AmaxQuantizer)
        # A kernel may count what no route needs, or leave it out.
        sizes = self.operands["x"].abs().amax(1)
        of_x = replace(of_x, tensor_maximum=(float((sizes * self.contributing.live.any(1)).max()), float(sizes.max())))
        least = most = 0.0
        for tokens in self._in_batches(self.routes.live.any(1)):
            some = self.of_tokens(tokens)
            for rows, h in some._first_stage_outputs(numerics, of_x, some.routes):
                rounded, is_needed = h.maybe_rounded(BF16), some.contributing.live.flatten()[rows, None]
                least, most = (
                    max(least, float((rounded.least * is_needed).max())),
                    max(most, float(rounded.largest.max())),
                )
        return of_x, replace(of_h, tensor_maximum=(least, most))

    def _first_stage_outputs(
        self, numerics: Numerics, quantizer: Quantizer, routes: Routes
    ) -> Iterator[tuple[Tensor, Estimate]]:
        stage = replace(self.first_stage(self._quantized_input(quantizer)), routes=routes)
        if isinstance(quantizer, AmaxQuantizer):
            stage = replace(stage, doubt=requantized(Estimate.exactly(self.operands["x"].double()), quantizer)[2])
        return ((piece.rows, piece.estimate) for piece in stage.expected(numerics) if piece.estimate)

    def _second_stages(self, numerics: Numerics, of_x: Quantizer, of_h: Quantizer) -> tuple[SecondStage, SecondStage]:
        """Stage 2 for the tokens whose `h` has only one permitted value, and for the others."""
        case, h = self.case, self._zeros(self.case.stage2())
        doubt = Doubt(*self.quantum.new_zeros((2, case.routes, case.I - case.inter_dim_pad)))
        for rows, estimate in self._first_stage_outputs(numerics, of_x, self.contributing):
            *parts, found = requantized(estimate, of_h)
            for whole, part in zip(h, (part for part in parts if part is not None), strict=True):
                as_bits(whole).flatten(0, 1)[rows, : part.shape[1]] = as_bits(part)
            doubt.reach[rows], doubt.likely_reach[rows] = found.reach, found.likely_reach
        stage, is_uncertain = self.second_stage(h), (doubt.reach != 0).reshape(case.T, -1).any(1, keepdim=True)
        known = replace(stage, routes=stage.routes.without(is_uncertain)).with_found_quantum()
        return known, replace(stage, routes=stage.routes.without(~is_uncertain), doubt=doubt)

    def parts(self, output: Arrays, numerics: Numerics) -> Iterator[Part]:
        def judged(name: str, stage: Problem[Any], result: Output) -> Part:
            # A stage's errors are independent only if the layer's are.
            return (stage if self.is_random else varied(stage, is_random=False)).as_part(name, result, numerics)

        out, a, a_scale, h, h_scale = tensors_of(output)
        case, x = self.case, self.operands["x"]
        verdict = judge_input(x, self.contributing, Output(a, a_scale, self.input_quantizer()))
        quantizing = QuantizeProblem.of_input(QuantizeCase(T=case.T, K=case.D, a_format=case.a_format), x, self.fp8)
        quantized = Arrays.of({"values": a, "scales": a_scale})
        yield Part("quantising the input", replace(quantizing, conventions=self.conventions), quantized, verdict)
        first = self.first_stage([a, a_scale])
        yield judged("stage 1 (gate and up)", first, first.output_form(()).read((h, h_scale)))
        yield judged("stage 2 (down)", self.second_stage([h, h_scale]).with_found_quantum(), Output(out))

    @property
    def _has_plain_reference(self) -> bool:
        """Whether `layer` computes this one, and there is a quantisation whose loss it can tell."""
        fmt = format_named(self.case.a_format)
        is_usual = self.case.glu and self.conventions.departures.keys() <= {*OF_QUANTIZERS, *OF_ROUTING, "promises"}
        return is_usual and fmt.is_quantized and fmt.rows_stand_alone

    def _error_and_loss(self, out: Tensor) -> tuple[float, float]:
        """Relative L2 of the output against the reference, and of that against the one that quantises nothing."""
        squares = self.quantum.new_zeros(4)
        for tokens in self._in_batches(self.routes.live.any(1)):
            quantized, ideal = (self.of_tokens(tokens)._reference(quantizes) for quantizes in (True, False))
            terms = (out[tokens] - quantized, quantized, quantized - ideal, ideal)
            squares += torch.stack([term.nan_to_num(0, 0, 0).square().sum() for term in terms])
        error, reference, loss, ideal_reference = squares.tolist()
        return math.sqrt(error / (reference or math.inf)), math.sqrt(loss / (ideal_reference or math.inf))

    def _reference(self, quantizes: bool) -> Tensor:
        def stored(values: Tensor) -> Tensor:
            quantizer = quantizer_for(self.case.a_format, self.fp8, values.shape[1], self.conventions)
            return quantizer.saturating().nearest(values)[2] if quantizes else values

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
            stored,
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

    form = OutputForm(
        {"token": len(x), "d": x.shape[1]}, x.device, None, quantized.values.dtype, scaled_by=quantized.scaled_by
    )
    return judge(quantized, form, pieces(), None)


PROBLEM = MoeProblem
