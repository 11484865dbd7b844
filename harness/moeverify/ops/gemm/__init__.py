"""The plain expert product, with a bias and gates: its cases."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from moeverify.cases.case import Cost, Role, Slot, data_families, strided_operands
from moeverify.cases.domains import Boolean, Choice, FormatName, Size, around
from moeverify.conventions import OF_EPILOGUES, OF_OUTPUTS
from moeverify.ops import Op
from moeverify.ops._forward import OPERAND_ARGUMENTS, ForwardCase

_EDGES = (1, 8, *around(16, 32, 64, 128, 256))


@dataclass(frozen=True, kw_only=True)
class GemmCase(ForwardCase):
    op = "gemm"
    operands = ("a", "w")
    depths = ("K",)
    launch_fields = ("block_size_m", "tile_config")

    N: int = Size(levels=(24, 64, 200), edges=_EDGES).field(64)
    K: int = Size(levels=(40, 128, 416), edges=(*_EDGES, 96, 384, 512)).field(128)
    a_format: str = FormatName().field("bf16")
    w_format: str = FormatName().field("bf16")
    doweight: bool = Boolean(option=True).field(False)
    input_per_route: bool = Boolean(option=True).field(False)
    data: str = data_families("fine", apart=("overflow",)).field("normal")
    strided: str = strided_operands("a", "w", "bias", in_some_formats=("a_scale", "w_scale", "w_zero")).field("all")
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids")).field("none")

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        routes = {"token": self.T, "slot": self.top_k}
        a, *others = self.input_slots(
            routes if self.input_per_route else {"token": self.T}, {"n": self.N}, {"k": self.K}
        )
        return replace(a, is_matrix=True), *others, Slot("y", routes | {"n": self.N}, self.plain_format, Role.RETURNED)

    @property
    def chances(self) -> int:
        return self.routes * self.N

    def is_meaningful(self) -> bool:
        return super().is_meaningful() and (self.top_k > 1 or not self.input_per_route)

    def cost(self) -> Cost:
        return self.product_cost(self.routes if self.input_per_route else self.T, self.N, self.K, self.routes * self.N)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # Exact sums of codes, under scales, gates and a bias that have every bit: any of them that is narrowed.
        yield cls(T=40, data="fine")
        yield cls(T=40, bias=True, doweight=True, data="fine")
        yield cls(T=9, doweight=True, data="overflow")
        # Enough rows for every code of both operands.
        yield cls(T=70, N=128, K=64, data="wide")
        # Many steps along K: a narrow accumulator.
        for data in ("rounding", "positive", "normal"):
            yield cls(T=8, E=2, top_k=1, N=32, K=4128, routing="single", data=data)
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, N=32, K=32, routing="ends", data="exact", block_size_m=128, sequence="cold")
        # Enough tiles along each axis to upset a grouped or remapped walk.
        yield cls(T=85, E=3, N=544, K=32, data="exact", block_size_m=16)
        yield cls(T=5, E=2, top_k=1, N=2336, K=32, data="exact")

        # For a GPU: the output past 2**32 elements, then a grid axis past 65,535.
        yield cls(T=131_072, E=8, top_k=8, N=4128, K=32, routing="ends", data="exact")
        yield cls(T=530_000, E=16, top_k=4, N=32, K=32, data="exact")


OP = Op(
    GemmCase,
    "moe_gemm",
    other_arguments=(*OPERAND_ARGUMENTS, "expert_map", "out"),
    production_shapes=("T=16,E=128,top_k=8,N=1536,K=4096", "T=4096,E=128,top_k=8,N=1536,K=4096,block_size_m=128"),
    conventions=(*OF_OUTPUTS, *OF_EPILOGUES),
)
