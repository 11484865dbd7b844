"""A8W4 stage 2: its cases."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from moeverify.cases.case import Cost, data_families
from moeverify.cases.domains import Choice, Flag, Size, around
from moeverify.ops._a8w4 import DEPTH_EDGES, DEPTH_LEVELS, MX_BLOCK, StageCase


@dataclass(frozen=True, kw_only=True)
class Stage2Case(StageCase):
    op = "stage2"
    other_arguments = ()

    D: int = Size(levels=(40, 64, 288), edges=(1, 16, *around(32, 64, 128, 256))).field(64)
    I: int = Size(least=32, step=MX_BLOCK, levels=DEPTH_LEVELS, edges=DEPTH_EDGES).field(128)
    doweight: bool = Flag(option=True).field(True)
    out_mode: str = Choice(choices=("bf16",), option=True).field("bf16")
    data: str = data_families("fine", "cancel").field("normal")

    def is_meaningful(self) -> bool:
        return super().is_meaningful() and (self.data != "cancel" or (self.doweight and self.top_k > 1))

    def cost(self) -> Cost:
        return self.product_cost(self.routes, self.D, self.I, self.T * self.D)

    @classmethod
    def is_called_with(cls, axes: Mapping[str, int]) -> bool:
        return super().is_called_with(axes) and axes["a"] == 3

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # One route and a short or exact sum leave one permitted answer: lost bits of a gate or the bias.
        for data in ("fine", "normal"):
            yield cls(T=40, top_k=1, I=32, data=data)
            yield cls(T=40, top_k=1, I=32, bias=True, data=data)
        for data in ("rounding", "normal"):
            yield cls(T=24, E=16, top_k=16, I=32, data=data)
        for data in ("rounding", "positive", "normal"):
            yield cls(T=8, E=2, top_k=1, D=32, I=4128, routing="single", data=data)
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, D=32, I=32, routing="ends", data="exact", block_size_m=128, sequence="cold")
        # Enough tiles along each axis to upset a grouped or remapped walk.
        yield cls(T=85, E=3, D=544, I=32, data="exact", block_size_m=16)
        yield cls(T=5, E=2, top_k=1, D=2336, I=32, data="exact")

        # For a GPU: the output, then the routes' buffer, past 2**31 elements; then a grid axis past 65,535.
        yield cls(T=530_000, E=2, top_k=1, D=4096, I=32, routing="ends", data="exact")
        yield cls(T=40_000, E=8, top_k=8, D=7168, I=32, data="exact")
        yield cls(T=530_000, E=16, top_k=4, D=32, I=32, data="exact")


CASE = Stage2Case
