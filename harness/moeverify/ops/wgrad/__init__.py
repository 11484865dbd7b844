"""The gating-weighted weight gradient: its cases."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moeverify.cases.case import Cost, Role, Slot, strided_operands, tiles
from moeverify.cases.domains import Boolean
from moeverify.conventions import OF_OUTPUTS
from moeverify.errors import UsageError
from moeverify.formats import MX_BLOCK, Format, format_named, summed_down
from moeverify.ops import Op
from moeverify.ops._gradients import PRODUCTION_SHAPES, GradientCase
from moeverify.routing import names_gates

_SCALES = ("grad_scale", "input_scale")


@dataclass(frozen=True, kw_only=True)
class WgradCase(GradientCase):
    op = "wgrad"
    operands = ("grad", "input")
    depths = ()

    bias_grad: bool = Boolean(levels=(), option=True).field(False)
    strided: str = strided_operands(*operands, in_some_formats=_SCALES).field("all")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bias_grad and self.sequence == "linear":
            raise UsageError("sequence=linear changes the operands' signs, and so that of the bias gradient")

    @property
    def formats(self) -> tuple[str, str]:
        return summed_down(self.format_pair[0]), summed_down(self.format_pair[1])

    def sizes_that_span(self, first: Format, second: Format) -> dict[str, int]:
        """With enough tokens for an expert to reach a second block of scales."""
        blocks = [format_named(summed_down(fmt.name)).block for fmt in (first, second)]
        rows = max(block[0] or 0 for block in blocks)
        return {"T": 3 * rows - 1, "N": (blocks[0][1] or 0) + MX_BLOCK, "K": (blocks[1][1] or 0) + MX_BLOCK}

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return (
            self.row_slot("grad", "n", self.grad_per_route, self.formats[0]),
            self.row_slot("input", "k", self.input_per_route, self.formats[1]),
            Slot("dw", {"expert": self.E, "n": self.N, "k": self.K}, self.dtype, Role.RETURNED),
        )

    def fitted_to(self, parameters: Collection[str]) -> list[Self]:
        """Rows gated beforehand show a kernel only top_k=1, so one that names no gates mostly runs ungated."""
        is_plain = all(self.is_default(name) for name in ("T", "E", "top_k", "layout", "sequence"))
        fitted = super().fitted_to(parameters)
        fitted = [*fitted, self] if is_plain and self not in fitted else fitted
        return [other for case in fitted for other in case.with_or_without("bias_grad", parameters)]

    def obstacle_for(self, parameters: Collection[str]) -> str | None:
        if self.bias_grad and "out" in parameters:
            return "`out` cannot hold the bias gradient too"
        is_quantized = any(format_named(name).is_quantized for name in self.formats)
        if self.gated and is_quantized and not names_gates(parameters):
            return "the kernel takes no gates, and quantised rows cannot be gated beforehand"
        return None

    @classmethod
    def caveats_for(cls, parameters: Collection[str]) -> list[str]:
        if names_gates(parameters):
            return []
        return ["It takes no gates, so in gated cases it was given one row for each route, already gated."]

    def cost(self) -> Cost:
        sorted_rows = self.routes + self.E * self.block_size_m
        return Cost(
            flops=2 * self.routes * self.N * self.K,
            operand_bytes=self.element_bytes * (self.grad_rows * self.N + self.input_rows * self.K),
            output_bytes=self.element_bytes * self.E * self.N * self.K,
            scratch_bytes=4 * (sorted_rows * (self.N + self.K) + self.E * self.N * self.K),
            steps=(self.sorted_blocks + self.E) * tiles(self.N) * tiles(self.K),
        )

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        for dtype in ("bf16", "fp16", "fp32"):
            # Many blocks for one expert: a narrow accumulator, or a limit on their number.
            for data in ("rounding", "positive"):
                yield cls(T=1100, E=2, top_k=1, N=32, K=32, dtype=dtype, routing="hot", data=data, gated=False)
            # So few terms that the bound is tight: lost operand bits.
            for gated in (False, True):
                yield cls(T=2, E=4, top_k=2, dtype=dtype, gated=gated)
        yield cls(T=4200, E=2, top_k=1, N=32, K=32, routing="hot", data="rounding", block_size_m=128)
        yield from (cls(T=9, dtype=dtype, data="overflow") for dtype in ("bf16", "fp16"))
        # So many terms and outputs that only the statistics see a biased rounding of each term.
        yield cls(T=1100, E=8, N=32, K=32, data="positive")
        yield cls(T=600, E=3, top_k=2, N=48, K=32, routing="skewed", block_size_m=16)
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, N=16, K=16, routing="ends", data="exact", block_size_m=128, sequence="cold")
        # Enough tiles along each axis to upset a grouped or remapped walk.
        yield cls(T=9, E=2, top_k=1, N=1160, K=136, data="exact")
        yield cls(T=9, E=2, top_k=1, N=136, K=1160, data="exact")

        # For a GPU: many more tiles than a persistent grid has programs, with uneven sums.
        # Then the output, then the gathered rows, past 2**31 elements; then each grid axis past 65,535.
        yield cls(T=900, E=21, N=2064, K=1040, routing="empty", data="rounding")
        yield cls(T=40, E=132, N=4096, K=4096, data="exact")
        yield cls(T=40_000, E=8, top_k=8, N=7168, K=32, data="rounding")
        yield cls(T=530_000, E=16, top_k=8, N=32, K=32, data="rounding")
        yield cls(T=3, E=2, top_k=1, N=33_024, K=33_024, routing="single", data="exact")


OP = Op(
    WgradCase,
    "moe_wgrad",
    other_arguments=(*_SCALES, "weight_shape", "out"),
    production_shapes=PRODUCTION_SHAPES,
    conventions=OF_OUTPUTS,
)
