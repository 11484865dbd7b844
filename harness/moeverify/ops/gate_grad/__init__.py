"""The gradient of the gates, from that of a token's output and each of its routes' rows: its cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moeverify.cases.case import Case, Cost, Role, Slot, call_sequences, routings, with_other_levels
from moeverify.cases.domains import Choice, Size, around, every
from moeverify.formats import format_named
from moeverify.ops import Op
from moeverify.routing import GROUPED

_ELEMENTS_PER_STEP = 2048


@dataclass(frozen=True, kw_only=True)
class GateGradCase(Case):
    op = "gate_grad"
    operands = ("grad", "route_out")
    lacks = ("block_size_m", "sentinel", "tail", "order")
    format_fields = ("dtype", "dtype")

    # The experts matter only in which ids count as dropped.
    E: int = with_other_levels("E", levels=(8,), edges=(1,))
    D: int = Size(levels=(40, 64, 288), edges=(1, 8, *around(64, 256, 1024), 2056)).field(64)
    dtype: str = every("bf16", "fp16", "fp32", always_printed=True).field("bf16")
    routing: str = Choice(choices=routings().choices, levels=("uniform", "single", "dropped")).field("uniform")
    data: str = every("exact", "rounding", "normal", "positive", always_printed=True).field("normal")
    strided: str = Choice(choices=("all", *operands, "topk_ids")).field("all")
    extra: str = Choice(choices=("none", "large_ids")).field("none")
    sequence: str = call_sequences("linear", "zero_padded", "permuted").field("repeat")

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        routes = {"token": self.T, "slot": self.top_k}
        return (
            Slot("grad", {"token": self.T, "d": self.D}, self.dtype),
            Slot("route_out", {**routes, "d": self.D}, self.dtype),
            Slot("dgates", {**routes, "gate": 1}, "fp32", Role.RETURNED),
        )

    @property
    def chances(self) -> int:
        return self.routes * self.D

    def cost(self) -> Cost:
        elements = self.routes * self.D
        operand_bytes = format_named(self.dtype).nbytes(elements + self.T * self.D)
        return Cost(2 * elements, operand_bytes, 4 * self.routes, 0, 1 + elements // _ELEMENTS_PER_STEP)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # Many steps along D: a narrow accumulator.
        yield from (cls(T=9, D=7168, data=data) for data in ("rounding", "positive"))
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, D=8, routing="ends", data="exact")

        # For a GPU: the rows past 2**31 elements, then a grid axis past 65,535.
        yield cls(T=40_000, E=8, top_k=8, D=7168, data="exact")
        yield cls(T=2_200_000, D=32, data="exact")


OP = Op(
    GateGradCase,
    "moe_gate_grad",
    routing_arguments=("topk_ids", "top_k", "num_experts", *GROUPED.unblocked_arguments),
    other_arguments=("out",),
    production_shapes=("T=4096,E=8,top_k=2,D=4096", "T=8192,E=256,top_k=8,D=7168"),
    conventions=("out_holds", "out_dtype"),
)
