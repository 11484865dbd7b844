"""What a quantiser gets, and the bytes that it must return."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.causes import Cause
from moeverify.errors import UsageError
from moeverify.operands.arguments import Arguments
from moeverify.operands.draws import Draws
from moeverify.operands.routes import Routes
from moeverify.ops.arrays import Array, tensors_of
from moeverify.ops.exact import Compared, ExactProblem
from moeverify.ops.hypothesis import varied
from moeverify.ops.problem import Baseline, Expected
from moeverify.ops.quantize import QuantizeCase
from moeverify.ops.quantize.operands import DTYPES, draw_input
from moeverify.ops.quantize.quantizer import Quantizer
from moeverify.verdict.expectation import rows_per_piece
from moeverify.verdict.output import Output
from moeverify_references import E2M1, ScaleRule, decode, decode_e8m0
from moeverify_references.formats import FORMAT_OF_DTYPE, pack_nibbles, unpack_nibbles
from moeverify_references.mx import BLOCK, in_blocks

SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def given_fp8(arguments: Arguments) -> torch.dtype:
    if not isinstance(fnuz := arguments.get("fnuz"), bool | None):
        raise UsageError(f"fnuz must be True or False, not {fnuz!r}")
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


@dataclass(frozen=True, eq=False)
class QuantizeProblem(ExactProblem[QuantizeCase]):
    fp8: torch.dtype

    @classmethod
    def draw(cls, case: QuantizeCase, draws: Draws, fp8: torch.dtype) -> Self:
        return cls.of_input(case, draw_input(case, draws), fp8)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        x = arguments.tensor("x", (None, None), *DTYPES.values())
        dtype = next(name for name in DTYPES if DTYPES[name] == x.dtype)
        return cls.of_input(arguments.case(QuantizeCase, T=len(x), K=x.shape[1], dtype=dtype), x, given_fp8(arguments))

    @classmethod
    def of_input(cls, case: QuantizeCase, x: Tensor, fp8: torch.dtype) -> Self:
        no_gates = x.new_zeros((len(x), 0), dtype=torch.float32)
        return cls(case, Routes(no_gates.int(), no_gates, 0), {"x": x}, no_gates.new_zeros(()), fp8)

    @property
    def quantizer(self) -> Quantizer:
        fmt = E2M1 if self.case.mx_format == "mxfp4" else FORMAT_OF_DTYPE[self.fp8]
        return Quantizer(fmt, ScaleRule(self.case.scale_rule))

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "fnuz": self.fp8 == torch.float8_e4m3fnuz}

    def arrays(self) -> Sequence[Array]:
        tokens, width = self.case.T, self.case.K
        scales = Array("scales", (tokens, width // BLOCK), SCALE_DTYPES)
        if self.case.mx_format == "mxfp4":
            return Array("values", (tokens, width // 2), (torch.uint8, torch.float4_e2m1fn_x2)), scales
        return Array("values", (tokens, width), (self.fp8,)), scales

    def compared(self, returned: Sequence[Tensor]) -> Compared:
        """A wrong scale changes its block's elements too, so scales are complained of first."""
        blocks = self.case.T * self.case.K // BLOCK
        counts = {"scales": 0, "element codes": 0}
        details: dict[str, str] = {}
        for kind, count, detail in self._differences(returned):
            counts[kind] += count
            details.setdefault(kind, detail)
        for (kind, count), total in zip(counts.items(), (blocks, blocks * BLOCK), strict=True):
            if count:
                complaint = f"{count} of {total} {kind} are wrong\nthe first is at {details[kind]}"
                return Compared(blocks * (BLOCK + 1), sum(counts.values()), complaint)
        return Compared(blocks * (BLOCK + 1))

    def accepts(self, returned: Sequence[Tensor]) -> bool:
        return next(self._differences(returned), None) is None

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Both are right, but a block may have had one permitted scale and then the other."""
        return BLOCK * int((tensors_of(first)[1] != tensors_of(second)[1]).sum())

    def reference(self) -> Sequence[Tensor]:
        quantizer, slabs = self.quantizer, self.operands["x"].split(rows_per_piece(self.case.K))
        scales = [quantizer.scales(slab)[0] for slab in slabs]
        codes = torch.cat([quantizer.codes(*pair)[0] for pair in zip(slabs, scales, strict=True)])
        return pack_nibbles(codes) if quantizer.fmt == E2M1 else codes.view(self.fp8), torch.cat(scales)

    def mistakes(self) -> Iterator[tuple[Cause, str, Self]]:
        for cause, words, quantizer in self.quantizer.mistakes():
            yield cause, words, varied(self, quantizer=quantizer)

    def baseline(self) -> Baseline:
        blocks, largest = in_blocks(self.operands["x"]), FORMAT_OF_DTYPE[self.fp8].largest

        def run() -> object:
            scales = (blocks.abs().amax(-1, keepdim=True).float() / largest).log2().ceil().exp2()
            return (blocks / scales).to(self.fp8), scales

        return Baseline("eager block maxima, a division and a cast to FP8", run)

    def _differences(self, returned: Sequence[Tensor]) -> Iterator[tuple[str, int, str]]:
        """For each slab of rows that has any: what is wrong, how many, and the first in words."""
        step, quantizer, fmt = rows_per_piece(self.case.K), self.quantizer, self.quantizer.fmt
        for first in range(0, self.case.T, step):
            x, codes, scales = (tensor[first : first + step] for tensor in (self.operands["x"], *returned))
            codes = unpack_nibbles(codes) if fmt == E2M1 else codes.view(torch.uint8)
            in_fp32, exactly = quantizer.scales(x)
            wanted_scales = torch.where(scales == exactly, exactly, in_fp32)
            wanted, fixed = quantizer.codes(x, wanted_scales)
            for count, row, block in _first(scales != wanted_scales):
                amax = float(in_blocks(x[row])[block].abs().amax())
                allowed = sorted({int(in_fp32[row, block]), int(exactly[row, block])})
                got = f"got code {int(scales[row, block])}, not {' or '.join(map(str, allowed))}"
                yield "scales", count, f"token {first + row}, block {block}, whose maximum is {amax:.9g}: {got}"
            for count, row, column in _first((codes != wanted) & fixed):
                value, scale = float(x[row, column]), float(decode_e8m0(wanted_scales[row])[column // BLOCK])
                got, not_ = (
                    f"0x{int(c):02X} ({float(decode(c, fmt)):g})" for c in (codes[row, column], wanted[row, column])
                )
                place = f"token {first + row}, column {column}, where x is {value:.9g}"
                yield "element codes", count, f"{place}, or {value / scale:.9g} under its scale: got {got}, not {not_}"


def _first(wrong: Tensor) -> Iterator[tuple[int, int, int]]:
    """(how many, the row and the column of the first), if there are any."""
    if count := int(wrong.sum()):
        yield count, *divmod(int(wrong.byte().argmax()), wrong.shape[1])


PROBLEM = QuantizeProblem
