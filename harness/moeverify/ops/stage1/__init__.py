"""A8W4 stage 1: its cases."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from moeverify.cases.case import Cost
from moeverify.cases.domains import Choice, Flag, Real, Size, every
from moeverify.errors import UsageError
from moeverify.ops._a8w4 import DEPTH_EDGES, DEPTH_LEVELS, MX_BLOCK, StageCase

_ACTIVATIONS = ("silu", "gelu", "swiglu", "situv2")


@dataclass(frozen=True, kw_only=True)
class Stage1Case(StageCase):
    op = "stage1"
    other_arguments = ()

    D: int = Size(least=32, step=MX_BLOCK, levels=DEPTH_LEVELS, edges=DEPTH_EDGES).field(128)
    I: int = Size(least=32, step=MX_BLOCK, levels=(32, 64, 160), edges=(32, 96, 128, 160, 224, 256, 288)).field(64)
    activation: str = every(*_ACTIVATIONS, option=True).field("silu")
    swiglu_limit: float | None = Real(least=0, most=1e6, optional=True, levels=(None, 1.5, 10.0), option=True).field(
        None
    )
    situ_beta: float = Real(least=0.01, most=1000, levels=(4.0, 1.5), option=True).field(4.0)
    situ_linear_beta: float = Real(least=0.01, most=1000, levels=(25.0, 3.0), option=True).field(25.0)
    doweight: bool = Flag(option=True).field(False)
    requantize: bool = Flag(option=True).field(True)
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids", "scale_extremes")).field("none")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sequence == "linear" and (self.activation not in ("silu", "gelu") or self.swiglu_limit):
            raise UsageError("sequence=linear needs silu or gelu without a limit")

    def is_meaningful(self) -> bool:
        # aiter's kernels and its reference disagree on a limit for situv2, and on a limit of 0 for swiglu.
        if self.activation == "situv2":
            applies = self.swiglu_limit is None
        else:
            betas_are_unset = self.is_default("situ_beta") and self.is_default("situ_linear_beta")
            applies = betas_are_unset and (self.activation, self.swiglu_limit) != ("swiglu", 0)
        return super().is_meaningful() and applies

    def cost(self) -> Cost:
        return self.product_cost(self.T, 2 * self.I, self.D, self.routes * self.I)

    @classmethod
    def is_called_with(cls, axes: Mapping[str, int]) -> bool:
        return super().is_called_with(axes) and axes["a"] == 2

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        for requantize in (True, False):
            for activation in _ACTIVATIONS:
                # The bound is tight on an exact sum: a coarse activation, or lost bits of a gate or the bias.
                base = cls(T=40, D=32, activation=activation, requantize=requantize, data="fine")
                yield base
                yield base.but(bias=True, doweight=True, data="fine" if activation in ("silu", "swiglu") else "normal")
            yield cls(T=70, D=64, I=128, data="wide", requantize=requantize)
            yield cls(T=40, D=256, I=128, data="rounding", requantize=requantize)
        yield cls(swiglu_limit=0.0)
        yield cls(activation="gelu", swiglu_limit=0.0)
        for data in ("rounding", "positive", "normal"):
            yield cls(T=8, E=2, top_k=1, D=4128, I=32, routing="single", data=data)
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, D=32, I=32, routing="ends", data="exact", block_size_m=128, sequence="cold")
        # Enough tiles along each axis to upset a grouped or remapped walk.
        yield cls(T=85, E=3, D=32, I=288, data="exact", block_size_m=16)
        yield cls(T=5, E=2, top_k=1, D=32, I=1184, data="exact")

        # For a GPU: the output past 2**32 elements, then a grid axis past 65,535.
        yield cls(T=131_072, E=8, top_k=8, D=32, I=4128, routing="ends", data="exact")
        yield cls(T=530_000, E=16, top_k=4, D=32, I=32, data="exact")


CASE = Stage1Case
