"""The sum over each token's rows in stage 2's buffer of routes: its cases."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from moeverify.cases.case import SORTED_FIELDS, Case, Cost, Role, Slot, call_sequences, routings, with_other_levels
from moeverify.cases.domains import Boolean, Choice, Size, around, every
from moeverify.conventions import OF_OUTPUTS, OF_TOKEN_SUMS
from moeverify.errors import UsageError
from moeverify.ops import Op
from moeverify.ops._stages import PlanName
from moeverify.ops.stage2 import check_route_out_width, route_out_slot
from moeverify.routing import GROUPED, names_gates
from moeverify_kernels.opus_plans import STAGE2_PLANS, stage2_plan

_PLAN = PlanName(find=stage2_plan)
_ELEMENTS_PER_STEP = 1024


@dataclass(frozen=True, kw_only=True)
class ReduceCase(Case):
    op = "reduce"
    operands = ("route_out",)
    lacks = ("block_size_m", *SORTED_FIELDS)
    launch_fields = ("plan",)

    # The experts matter only in which ids count as dropped.
    E: int = with_other_levels("E", levels=(8,), edges=(1,))
    D: int = Size(levels=(40, 64, 288), edges=(1, 8, *around(64, 1024), 2056)).field(64)
    out_mode: str = every("bf16", "fp8", option=True).field("bf16")
    plan: str | None = _PLAN.field(None)
    gated: bool = Boolean(levels=()).field(False)
    num_local_tokens: bool = Boolean(levels=(), option=True).field(False)
    routing: str = Choice(choices=routings().choices, levels=("uniform", "single", "dropped")).field("uniform")
    data: str = every("exact", "rounding", "normal", "wide", always_printed=True).field("normal")
    strided: str = Choice(choices=("all", "route_out", "topk_ids"), on_request=("topk_weights",)).field("all")
    extra: str = Choice(choices=("none", "large_ids")).field("none")
    sequence: str = call_sequences("linear", "zero_padded", "permuted").field("repeat")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_route_out_width(self.out_mode, self.D)

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if values.get("plan") is None:
            return {}
        _PLAN.check("plan", values["plan"])
        if (mode := stage2_plan(values["plan"]).out_mode) == "atomic":
            raise UsageError(f"{values['plan']} adds atomically, so it has no reduce")
        return {"out_mode": mode}

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        out = Slot("out", {"token": self.T, "d": self.D}, "bf16", Role.RETURNED)
        return route_out_slot(self, self.D, self.out_mode), out

    def fitted_to(self, parameters: Collection[str]) -> list[Self]:
        cases = self.with_or_without("num_local_tokens", parameters)
        if not names_gates(parameters):
            return cases
        return [other for case in cases for other in case.with_or_without("gated", ["gated"])]

    def obstacle_for(self, parameters: Collection[str]) -> str | None:
        return "the kernel takes no gates" if self.gated and not names_gates(parameters) else None

    def cost(self) -> Cost:
        elements = self.routes * self.D
        operand_bytes = elements * 9 // 8 if self.out_mode == "fp8" else 2 * elements
        return Cost(elements, operand_bytes, 2 * self.T * self.D, 0, 1 + self.T * self.D // _ELEMENTS_PER_STEP)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        for out_mode in ("bf16", "fp8"):
            for data in ("rounding", "normal"):
                yield cls(T=9, E=17, top_k=17, out_mode=out_mode, data=data)
        # Each width of the reduce, with a tile and a part of another.
        for width, plan in {plan.reduce_width: plan for plan in STAGE2_PLANS}.items():
            if width:
                yield cls.of(T=2, E=6, top_k=6, D=width + 256, plan=plan.name, data="rounding")

        # For a GPU: the buffer past 2**31 elements, then a grid axis past 65,535.
        for out_mode in ("bf16", "fp8"):
            yield cls(T=40_000, E=8, top_k=8, D=7168, out_mode=out_mode, data="exact")
        yield cls(T=2_200_000, D=8, data="exact")


OP = Op(
    ReduceCase,
    "moe_reduce",
    routing_arguments=("topk_ids", "topk_weights", "top_k", "num_experts", *GROUPED.unblocked_arguments),
    production_shapes=("T=16,E=384,top_k=6,D=7168", "T=8192,E=384,top_k=6,D=7168"),
    other_arguments=("out",),
    conventions=(*OF_OUTPUTS, *OF_TOKEN_SUMS),
)
