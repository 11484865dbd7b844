"""Quantisation to MXFP8 or MXFP4: its cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

from moeverify.cases.case import SORTED_FIELDS, Case, Cost, Role, Slot, call_sequences
from moeverify.cases.domains import Choice, Size, every
from moeverify.formats import FORMATS, MX_BLOCK
from moeverify.ops import Op

_DTYPES = ("bf16", "fp16", "fp32")
_FORMATS = ("mxfp8", "mxfp4")
_RULES = ("round_up", "round_down", "even", "ceil")
_DATA = ("exact", "rounding", "normal", "wide", "boundary", "tiny")
_EDGES = (32, 64, 96, 128, 224, 256, 288, 480, 512, 544, 1056, 4128)
_ELEMENTS_PER_STEP = 4096


@dataclass(frozen=True, kw_only=True)
class QuantizeCase(Case):
    op = "quantize"
    operands = ("x",)
    lacks = ("E", "top_k", "routing", "block_size_m", "strided", *SORTED_FIELDS)
    has_bounds = False

    K: int = Size(least=32, step=MX_BLOCK, levels=(32, 160, 544), edges=_EDGES).field(128)
    dtype: str = every(*_DTYPES, always_printed=True).field("bf16")
    mx_format: str = every(*_FORMATS, option=True).field("mxfp8")
    scale_rule: str = every(*_RULES, option=True).field("round_up")
    data: str = every(*_DATA, always_printed=True).field("normal")
    extra: str = Choice(choices=("none", "scale_extremes")).field("none")
    sequence: str = call_sequences().field("repeat")

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        axes = {"token": self.T, "k": self.K}
        return Slot("x", axes, self.dtype), Slot("values", axes, self.mx_format, Role.RETURNED)

    def cost(self) -> Cost:
        elements = self.T * self.K
        return Cost(
            flops=elements,
            operand_bytes=FORMATS[self.dtype].nbytes(elements),
            output_bytes=FORMATS[self.mx_format].nbytes(elements),
            scratch_bytes=0,
            steps=1 + self.T * max(self.K, 256) // _ELEMENTS_PER_STEP,
        )

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # Each rule steps at a significand of its own in each format, which pairs of fields would miss.
        for mx_format, scale_rule in product(_FORMATS, _RULES):
            base = cls(T=48, K=256, mx_format=mx_format, scale_rule=scale_rule)
            yield from (base.but(data="boundary", dtype=dtype) for dtype in _DTYPES)
            yield from (base.but(data=data, dtype="fp32") for data in ("rounding", "wide", "tiny"))

        # For a GPU: the output past 2**32 elements, then a grid axis past 65,535.
        yield cls(T=530_000, K=8224, data="rounding")
        yield cls(T=8_400_000, K=32, data="rounding")


OP = Op(QuantizeCase, "moe_quantize", other_arguments=("fnuz",), routing_arguments=())
