"""What the cases of the two routing layouts share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from moeverify.cases.case import Case, Cost, call_sequences, routings

_ROUTES_PER_STEP = 16
_EXPERTS_PER_STEP = 32


@dataclass(frozen=True, kw_only=True)
class LayoutCase(Case):
    has_bounds = False

    routing: str = routings().field("uniform")
    sequence: str = call_sequences().field("repeat")

    def cost(self) -> Cost:
        rows = self.routes + self.E * self.block_size_m
        return Cost(
            flops=self.routes,
            operand_bytes=4 * len(self.operands) * self.routes,
            output_bytes=4 * len(self.operands) * rows,
            # Two counts for each expert in each run of 64 routes.
            scratch_bytes=8 * self.E * (self.routes // 64 + 1),
            steps=1 + self.routes // _ROUTES_PER_STEP + self.E // _EXPERTS_PER_STEP,
        )

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # A scan over the experts that stops at 512 or 1024, with routes on both sides.
        for experts in (513, 896, 1024, 1025, 2100):
            yield cls(T=200, E=experts, top_k=16, routing="balanced", block_size_m=16)
        # Every expert wastes all but one row of a block, so the arrays are as full as they can be.
        yield cls(T=1, E=16, top_k=16, block_size_m=128)
        yield cls(T=17, E=5, top_k=5, block_size_m=16)
        # Counts past 8 bits, and slots up to the last that a packed id holds.
        yield cls(T=1100, E=9, top_k=3, routing="hot", block_size_m=128)
        yield cls(T=3, E=130, top_k=127, block_size_m=16)
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, routing="ends", block_size_m=128, sequence="cold")

        # For a GPU: one expert's count past 16 bits, more than 65,535 blocks, and flat ids past 24 bits.
        yield cls(T=70_000, E=896, top_k=16, routing="hot")
        yield cls(T=530_000, E=16, top_k=4, block_size_m=16)
        yield cls(T=2_200_000, E=16, top_k=8)
