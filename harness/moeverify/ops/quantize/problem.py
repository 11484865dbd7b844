"""What a quantiser gets, and what it must return. For MX that is settled to the byte."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.formats import format_named
from moeverify.formats.amax_quantizer import AmaxQuantizer, quantizer_for
from moeverify.formats.operand import FLOAT_DTYPES, float_format_of, torch_dtypes, values_dtype
from moeverify.formats.quantized import odd_factors
from moeverify.formats.quantizer import Quantizer
from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.ops.exact import Differences, ExactProblem
from moeverify.ops.hypothesis import Hypothesis, Scene, varied
from moeverify.ops.problem import Baseline, Expected
from moeverify.ops.quantize import QuantizeCase
from moeverify.ops.quantize.draws import draw_input
from moeverify.ops.quantize.scaled import Difference, ScaledQuantization, first_wrong
from moeverify.oracle.expectation import rows_per_piece
from moeverify.oracle.output import Array, Output, tensors_of
from moeverify.routing.routes import Routes
from moeverify_references import E2M1, decode, decode_e8m0
from moeverify_references.formats import FORMAT_OF_DTYPE, pack_nibbles, unpack_nibbles
from moeverify_references.mx import BLOCK, in_blocks


@dataclass(frozen=True, eq=False)
class QuantizeProblem(ExactProblem[QuantizeCase]):
    fp8: torch.dtype

    @classmethod
    def draw(cls, case: QuantizeCase, draws: Draws, fp8: torch.dtype) -> Self:
        problem = cls.of_input(case, draw_input(case, draws), fp8)
        if not format_named(case.result_format).has_global_scale:
            return problem
        return problem.with_tensors({"a_global_scale": (odd_factors(draws, "global scale", 1) / 4).float()})

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        x = arguments.tensor("x", (None, None), *FLOAT_DTYPES.values())
        case = arguments.case(QuantizeCase, T=len(x), K=x.shape[1], dtype=float_format_of(x.dtype))
        problem = cls.of_input(case, x, arguments.fp8())
        if not format_named(case.result_format).has_global_scale:
            return problem
        return problem.with_tensors({"a_global_scale": arguments.tensor("a_global_scale", (1,), torch.float32)})

    @classmethod
    def of_input(cls, case: QuantizeCase, x: Tensor, fp8: torch.dtype) -> Self:
        return cls(case, Routes.none(x), {"x": x}, x.new_zeros(()), fp8)

    @property
    def quantizer(self) -> Quantizer:
        case, conventions = self.case, self.conventions
        if not case.is_default("scale_rule"):
            conventions = replace(conventions, scales_follow=case.scale_rule)
        quantizer = quantizer_for(case.result_format, self.fp8, case.K, conventions)
        if "a_global_scale" in self.operands:
            assert isinstance(quantizer, AmaxQuantizer)
            return replace(quantizer, global_scale=float(self.operands["a_global_scale"]))
        return quantizer

    def arguments(self) -> dict[str, Any]:
        more = {"a_format": self.case.result_format, "fnuz": self.fp8 == torch.float8_e4m3fnuz}
        return {"a_global_scale": None, **super().arguments(), **more}

    def arrays(self) -> Sequence[Array]:
        fmt = format_named(self.result.format)
        values, scales, *_ = fmt.shapes(self.result.shape)
        dtypes = (values_dtype(fmt, self.fp8),) if fmt.is_fp8 else torch_dtypes(fmt.dtypes)
        return Array("values", values, dtypes), Array("scales", scales, torch_dtypes(fmt.scale_dtypes))

    def compared(self, returned: Sequence[Tensor]) -> Differences:
        """A wrong scale changes its block's elements too, so scales are complained of first."""
        elements, blocks = self.case.T * self.case.K, returned[1].numel()
        counts = {"scales": 0, "element codes": 0}
        details: dict[str, str] = {}
        for kind, count, detail in self._differences(returned):
            counts[kind] += count
            details.setdefault(kind, detail)
        for (kind, count), total in zip(counts.items(), (blocks, elements), strict=True):
            if count:
                complaint = f"{count} of {total} {kind} are wrong\nthe first is at {details[kind]}"
                return Differences(blocks + elements, sum(counts.values()), complaint)
        return Differences(blocks + elements)

    def accepts(self, returned: Sequence[Tensor]) -> bool:
        return next(self._differences(returned), None) is None

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Both are right, but a block may have had one permitted scale and then the other."""
        return BLOCK * int((as_bits(tensors_of(first)[1]) != as_bits(tensors_of(second)[1])).sum())

    def reference(self) -> Sequence[Tensor]:
        if scaled := self._scaled():
            return scaled.reference()
        quantizer, slabs = self.quantizer, self.operands["x"].split(rows_per_piece(self.case.K))
        scales = [quantizer.scale_codes(quantizer.maxima(slab.double().abs())) for slab in slabs]
        codes = torch.cat([quantizer.codes(*pair)[0] for pair in zip(slabs, scales, strict=True)])
        return pack_nibbles(codes) if quantizer.fmt == E2M1 else codes.view(self.fp8), torch.cat(scales)

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        for cause, words, quantizer in self.quantizer.faults():
            yield Hypothesis(cause, words, varied(self, quantizer=quantizer))

    def baseline(self) -> Baseline:
        blocks, largest = in_blocks(self.operands["x"]), FORMAT_OF_DTYPE[self.fp8].largest

        def run() -> object:
            scales = (blocks.abs().amax(-1, keepdim=True).float() / largest).log2().ceil().exp2()
            return (blocks / scales).to(self.fp8), scales

        return Baseline("eager block maxima, a division and a cast to FP8", run)

    def _scaled(self) -> ScaledQuantization | None:
        if not isinstance(quantizer := self.quantizer, AmaxQuantizer):
            return None
        return ScaledQuantization(self.operands["x"], quantizer, format_named(self.result.format).block[0])

    def _differences(self, returned: Sequence[Tensor]) -> Iterator[Difference]:
        """For each slab of rows that has any."""
        scaled = self._scaled()
        return scaled.differences(returned) if scaled else self._differences_in_mx(returned)

    def _differences_in_mx(self, returned: Sequence[Tensor]) -> Iterator[Difference]:
        step, quantizer, fmt = rows_per_piece(self.case.K), self.quantizer, self.quantizer.fmt
        for first in range(0, self.case.T, step):
            x, codes, scales = (tensor[first : first + step] for tensor in (self.operands["x"], *returned))
            codes = unpack_nibbles(codes) if fmt == E2M1 else codes.view(torch.uint8)
            # The contract allows a block either reading of the rule.
            maxima = quantizer.maxima(x.double().abs())
            in_fp32, exactly = quantizer.scale_codes(maxima), quantizer.scale_codes(maxima, exactly=True)
            wanted_scales = torch.where(scales == exactly, exactly, in_fp32)
            wanted, fixed = quantizer.codes(x, wanted_scales)
            for count, row, block in first_wrong(scales != wanted_scales):
                amax = float(maxima[row, block])
                allowed = sorted({int(in_fp32[row, block]), int(exactly[row, block])})
                got = f"got code {int(scales[row, block])}, not {' or '.join(map(str, allowed))}"
                yield "scales", count, f"token {first + row}, block {block}, whose maximum is {amax:.9g}: {got}"
            for count, row, column in first_wrong((codes != wanted) & fixed):
                value, scale = float(x[row, column]), float(decode_e8m0(wanted_scales[row])[column // BLOCK])
                got, not_ = (
                    f"0x{int(c):02X} ({float(decode(c, fmt)):g})" for c in (codes[row, column], wanted[row, column])
                )
                place = f"token {first + row}, column {column}, where x is {value:.9g}"
                yield "element codes", count, f"{place}, or {value / scale:.9g} under its scale: got {got}, not {not_}"


PROBLEM = QuantizeProblem
