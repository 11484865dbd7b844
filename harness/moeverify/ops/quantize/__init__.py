"""Quantising activations: its cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

from moeverify.cases.case import SORTED_FIELDS, Case, Cost, Role, Slot, call_sequences
from moeverify.cases.domains import Choice, FormatName, Size, every
from moeverify.conventions import OF_QUANTIZERS
from moeverify.errors import UsageError
from moeverify.formats import MX_BLOCK, format_named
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
    format_fields = ("dtype", "a_format")

    K: int = Size(least=32, step=MX_BLOCK, levels=(32, 160, 544), edges=_EDGES).field(128)
    dtype: str = every(*_DTYPES, always_printed=True).field("bf16")
    mx_format: str = every(*_FORMATS, option=True).field("mxfp8")
    scale_rule: str = every(*_RULES, on_request=("floor",), option=True).field("round_up")
    # In place of `mx_format`, for a kernel that declares its formats.
    a_format: str | None = FormatName().field(None)
    data: str = every(*_DATA, always_printed=True).field("normal")
    extra: str = Choice(choices=("none", "scale_extremes")).field("none")
    sequence: str = call_sequences().field("repeat")

    def __post_init__(self) -> None:
        super().__post_init__()
        fmt = format_named(self.result_format)
        if not fmt.is_quantized or fmt.zero_code:
            raise UsageError(f"quantize gives a format that has scales and a sign, and {fmt.name} is not one")
        if fmt.block == (None, 1):
            raise UsageError("quantize gives no scales for whole columns; check it on the transposed input")

    @property
    def result_format(self) -> str:
        return self.a_format or self.mx_format

    def is_meaningful(self) -> bool:
        """What subnormal scales, NaN and Inf become is settled only for MX, and only that has a choice of rules."""
        is_for_mx = self.data == "tiny" or self.extra != "none" or not self.is_default("scale_rule")
        is_mx = format_named(self.result_format).is_mx
        return (
            super().is_meaningful() and (is_mx or not is_for_mx) and not (self.a_format and self.mx_format != "mxfp8")
        )

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        axes = {"token": self.T, "k": self.K}
        return Slot("x", axes, self.dtype), Slot("values", axes, self.result_format, Role.RETURNED)

    def cost(self) -> Cost:
        elements = self.T * self.K
        return Cost(
            flops=elements,
            operand_bytes=format_named(self.dtype).nbytes(elements),
            output_bytes=format_named(self.result_format).nbytes(elements),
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


OP = Op(
    QuantizeCase,
    "moe_quantize",
    other_arguments=("fnuz", "a_global_scale"),
    routing_arguments=(),
    conventions=OF_QUANTIZERS,
)
