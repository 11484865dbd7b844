"""The gating-weighted data gradient: its cases."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moeverify.cases.case import Cost, Role, Slot, strided_operands, tiles
from moeverify.conventions import OF_OUTPUTS, OF_TOKEN_SUMS
from moeverify.formats import MX_BLOCK, Format, format_named, summed_down
from moeverify.ops import Op
from moeverify.ops._gradients import PRODUCTION_SHAPES, GradientCase
from moeverify.routing import names_gates

_SCALES = ("grad_scale", "weight_scale")


@dataclass(frozen=True, kw_only=True)
class DgradCase(GradientCase):
    op = "dgrad"
    operands = ("grad", "weight")
    depths = ("N",)

    strided: str = strided_operands(*operands, in_some_formats=_SCALES).field("all")

    @property
    def formats(self) -> tuple[str, str]:
        return self.format_pair[0], summed_down(self.format_pair[1])

    def sizes_that_span(self, first: Format, second: Format) -> dict[str, int]:
        rows, columns = format_named(summed_down(second.name)).block
        return {"N": 2 * max(first.block[1] or 0, rows or 0), "K": (columns or 0) + MX_BLOCK}

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return (
            self.row_slot("grad", "n", self.grad_per_route, self.formats[0]),
            Slot("weight", {"expert": self.E, "n": self.N, "k": self.K}, self.formats[1]),
            self.row_slot("dx", "k", self.input_per_route, self.dtype, Role.RETURNED),
        )

    @property
    def summed_routes(self) -> int:
        """The most that add to one row of the output."""
        return 1 if self.input_per_route else self.top_k

    @property
    def chances(self) -> int:
        return self.input_rows * self.K

    def obstacle_for(self, parameters: Collection[str]) -> str | None:
        return "the kernel takes no gates" if self.gated and not names_gates(parameters) else None

    @classmethod
    def caveats_for(cls, parameters: Collection[str]) -> list[str]:
        return [] if names_gates(parameters) else ["It takes no gates, so only ungated cases were run."]

    def cost(self) -> Cost:
        return Cost(
            flops=2 * self.routes * self.N * self.K,
            operand_bytes=self.element_bytes * (self.grad_rows + self.E * self.K) * self.N,
            output_bytes=self.element_bytes * self.input_rows * self.K,
            scratch_bytes=4 * (self.routes * (self.N + self.K) + self.N * self.K),
            steps=self.sorted_blocks * tiles(self.N) * tiles(self.K),
        )

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        for dtype in ("bf16", "fp16", "fp32"):
            # One route leaves one permitted answer, or a tight bound: a wrong rounding, or lost operand bits.
            yield cls(T=40, top_k=1, dtype=dtype, data="rounding")
            yield from (cls(T=40, top_k=1, N=2, dtype=dtype, gated=gated) for gated in (False, True))
            # Many steps along N: a narrow accumulator.
            yield cls(T=8, E=1, top_k=1, N=1100, K=32, dtype=dtype, data="rounding")
        yield from (cls(T=9, dtype=dtype, data="overflow") for dtype in ("bf16", "fp16"))
        # So many terms and outputs that only the statistics see a biased rounding of each term.
        yield cls(T=256, E=1, top_k=1, N=1100, K=32, data="positive", block_size_m=128)
        # Many routes for one token: a narrow sum of them.
        for data in ("rounding", "positive"):
            yield cls(T=24, E=16, top_k=16, N=32, data=data)
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, N=16, K=16, routing="ends", data="exact", block_size_m=128, sequence="cold")
        # Enough tiles along each axis to upset a grouped or remapped walk.
        yield cls(T=85, E=3, N=32, K=272, data="exact", block_size_m=16)
        yield cls(T=5, E=1, top_k=1, N=32, K=2336, data="exact")

        # For a GPU: many more tiles than a persistent grid has programs.
        # Then the output, then the routes' rows, past 2**31 elements; then a grid axis past 65,535.
        yield cls(T=1800, E=21, N=1040, K=2064, routing="empty", data="rounding")
        yield cls(T=530_000, E=2, top_k=1, N=32, K=4096, routing="ends", data="exact")
        yield cls(T=40_000, E=8, top_k=8, N=32, K=7168, data="exact")
        yield cls(T=530_000, E=16, top_k=8, N=32, K=32, data="exact")


OP = Op(
    DgradCase,
    "moe_dgrad",
    other_arguments=(*_SCALES, "out"),
    production_shapes=PRODUCTION_SHAPES,
    conventions=(*OF_OUTPUTS, *OF_TOKEN_SUMS),
)
