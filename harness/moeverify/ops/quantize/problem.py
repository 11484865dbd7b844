"""What a quantiser gets, and the bytes that it must return."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.formats import FORMATS
from moeverify.formats.mx import SCALE_DTYPES
from moeverify.formats.operand import FLOAT_DTYPES, float_format_of, torch_dtypes
from moeverify.formats.quantizer import Quantizer
from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.ops.exact import Differences, ExactProblem
from moeverify.ops.hypothesis import Hypothesis, Scene, varied
from moeverify.ops.problem import Baseline, Expected
from moeverify.ops.quantize import QuantizeCase
from moeverify.oracle.expectation import rows_per_piece
from moeverify.oracle.output import Array, Output, tensors_of
from moeverify.routing.routes import Routes
from moeverify_references import E2M1, E4M3FN, decode, decode_e8m0
from moeverify_references.formats import FORMAT_OF_DTYPE, FP32, pack_nibbles, power_of_two, round_to, unpack_nibbles
from moeverify_references.mx import BLOCK, in_blocks

# Rows repeat after so many. It is prime, so an offset that wraps at a power of two lands on another row.
_PERIOD = 4099
# Where some rule steps up: at a power of two, at each format's largest value, and at `even`'s two midpoints.
_STEPS = (1.0, 1.5, 1.75, 1.875, 1.9375)
# No rule gives this maximum another scale than it gives 1, apart from `ceil`.
_PLAIN_MAXIMUM = 1.5
# The binades of the blocks' maxima, for bf16 and fp32 and then for fp16.
_BINADES = {"wide": ((-110, 126), (-14, 14)), "tiny": ((-126, -116), (-22, -12))}
_USUAL_BINADES = (-2, 8)


@dataclass(frozen=True, eq=False)
class QuantizeProblem(ExactProblem[QuantizeCase]):
    fp8: torch.dtype

    @classmethod
    def draw(cls, case: QuantizeCase, draws: Draws, fp8: torch.dtype) -> Self:
        return cls.of_input(case, _draw_input(case, draws), fp8)

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        x = arguments.tensor("x", (None, None), *FLOAT_DTYPES.values())
        dtype = float_format_of(x.dtype)
        return cls.of_input(arguments.case(QuantizeCase, T=len(x), K=x.shape[1], dtype=dtype), x, arguments.fp8())

    @classmethod
    def of_input(cls, case: QuantizeCase, x: Tensor, fp8: torch.dtype) -> Self:
        no_gates = x.new_zeros((len(x), 0), dtype=torch.float32)
        return cls(case, Routes(no_gates.int(), no_gates, 0), {"x": x}, no_gates.new_zeros(()), fp8)

    @property
    def quantizer(self) -> Quantizer:
        fmt = E2M1 if self.case.mx_format == "mxfp4" else FORMAT_OF_DTYPE[self.fp8]
        return Quantizer(fmt, BLOCK, self.case.scale_rule)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "fnuz": self.fp8 == torch.float8_e4m3fnuz}

    def arrays(self) -> Sequence[Array]:
        values, scales = FORMATS[self.result.format].shapes(self.result.shape)
        dtypes = torch_dtypes(FORMATS["mxfp4"].dtypes) if self.case.mx_format == "mxfp4" else (self.fp8,)
        return Array("values", values, dtypes), Array("scales", scales, SCALE_DTYPES)

    def compared(self, returned: Sequence[Tensor]) -> Differences:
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
                return Differences(blocks * (BLOCK + 1), sum(counts.values()), complaint)
        return Differences(blocks * (BLOCK + 1))

    def accepts(self, returned: Sequence[Tensor]) -> bool:
        return next(self._differences(returned), None) is None

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        """Both are right, but a block may have had one permitted scale and then the other."""
        return BLOCK * int((tensors_of(first)[1] != tensors_of(second)[1]).sum())

    def reference(self) -> Sequence[Tensor]:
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

    def _differences(self, returned: Sequence[Tensor]) -> Iterator[tuple[str, int, str]]:
        """For each slab of rows that has any: what is wrong, how many, and the first in words."""
        step, quantizer, fmt = rows_per_piece(self.case.K), self.quantizer, self.quantizer.fmt
        for first in range(0, self.case.T, step):
            x, codes, scales = (tensor[first : first + step] for tensor in (self.operands["x"], *returned))
            codes = unpack_nibbles(codes) if fmt == E2M1 else codes.view(torch.uint8)
            # The contract allows a block either reading of the rule.
            maxima = quantizer.maxima(x.double().abs())
            in_fp32, exactly = quantizer.scale_codes(maxima), quantizer.scale_codes(maxima, exactly=True)
            wanted_scales = torch.where(scales == exactly, exactly, in_fp32)
            wanted, fixed = quantizer.codes(x, wanted_scales)
            for count, row, block in _first(scales != wanted_scales):
                amax = float(maxima[row, block])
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


def _draw_input(case: QuantizeCase, draws: Draws) -> Tensor:
    """The same for both FP8 flavours. Every element is zero or normal in fp32, unless the kernel opts in to more."""
    dtype, shape = FLOAT_DTYPES[case.dtype], (min(case.T, _PERIOD), case.K // BLOCK)
    values, nudges = _relative_to_the_binade(case, draws, shape)
    least, most = _BINADES[case.data][dtype == torch.float16] if case.data in _BINADES else _USUAL_BINADES
    values = values * power_of_two(draws.integers("binade", least, most, *shape))[..., None]
    x = round_to(values, FORMAT_OF_DTYPE[dtype]).to(dtype)
    as_bits(x).add_(nudges * (x != 0))
    x = torch.where(x.abs().float() < FP32.least_normal, 0, x)
    if case.data == "wide":
        zero = draws.one_in("zero", 8, *shape, BLOCK) | draws.one_in("zero block", 6, *shape)[..., None]
        zero[-1:, -1] = False
        x = x.masked_fill(zero, 0)
    if case.extra == "scale_extremes":
        spoilt = draws.one_in("spoilt block", 4, *shape)[..., None] & _one_lane("spoilt lane", draws, shape)
        # Made on the host, because devices' casts give NaN different bits.
        not_finite = torch.tensor([math.inf, math.nan], dtype=dtype)
        x = torch.where(spoilt, draws.choice("not finite", not_finite, *shape)[..., None], x)
    # Signs come last, so that zeros have them too.
    negative = draws.one_in("negative", 2, *shape, BLOCK).to(as_bits(x).dtype) << (8 * dtype.itemsize - 1)
    rows = (as_bits(x) | negative).flatten(1)
    return rows[torch.arange(case.T, device=draws.device) % _PERIOD].view(dtype)


def _relative_to_the_binade(case: QuantizeCase, draws: Draws, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """(magnitudes, by how many units in the input's last place to move each)."""
    lanes = (*shape, BLOCK)
    bell, nudges = draws.bell("x", *lanes).abs().double(), draws.integers("nudge", -1, 1, *lanes)
    largest = _one_lane("largest", draws, shape)
    if case.data == "normal":
        return bell, nudges * 0
    if case.data == "wide":
        return bell / 4 * power_of_two(-draws.integers("depth", 0, 22, *lanes) * ~largest), nudges * 0
    if case.data in ("boundary", "tiny"):
        return torch.where(largest, draws.choice("step", _STEPS, *shape)[..., None], bell / 4), nudges * largest
    # Divided by its top binade, FN has the values that FNUZ has.
    fmt = E2M1 if case.mx_format == "mxfp4" else E4M3FN
    grid = decode(torch.arange(fmt.sign_bit, dtype=torch.uint8), fmt) / 2**fmt.largest_exponent
    grid = grid[grid <= _PLAIN_MAXIMUM]
    table = grid if case.data == "exact" else (grid[1:] + grid[:-1]) / 2
    values = torch.where(largest, _PLAIN_MAXIMUM, draws.choice("x", table, *lanes))
    return values, nudges * (~largest & (case.data == "rounding"))


def _one_lane(name: str, draws: Draws, shape: tuple[int, int]) -> Tensor:
    return draws.integers(name, 0, BLOCK - 1, *shape)[..., None] == torch.arange(BLOCK, device=draws.device)


PROBLEM = QuantizeProblem
