"""Stage 2, the down projection with its sum over a token's routes: its cases."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from moeverify.cases.case import Case, Cost, Role, Slot, data_families
from moeverify.cases.domains import Boolean, Size, around, every
from moeverify.conventions import OF_EPILOGUES, OF_OUTPUTS, OF_TOKEN_SUMS
from moeverify.errors import UsageError
from moeverify.formats import MX_BLOCK
from moeverify.ops import Op
from moeverify.ops._forward import OPERAND_ARGUMENTS
from moeverify.ops._stages import DEPTH_EDGES, DEPTH_LEVELS, PlanName, StageCase, rounded_up
from moeverify_kernels.opus_plans import PLANS_BY_NAME, STAGE2_PLANS, Stage2Plan, stage2_plan

_PLAN = PlanName(find=stage2_plan)
_ROUTE_GROUP = 8


def check_route_out_width(out_mode: str, model_dim: int) -> None:
    if out_mode == "fp8" and model_dim % _ROUTE_GROUP:
        raise UsageError(f"out_mode=fp8 needs D to be a multiple of {_ROUTE_GROUP}, not {model_dim}")


def route_out_slot(case: Case, model_dim: int, out_mode: str, plain_format: str = "bf16") -> Slot:
    axes, is_fp8 = {"token": case.T, "slot": case.top_k, "d": model_dim}, out_mode == "fp8"
    return Slot("route_out", axes, "route_out" if is_fp8 else plain_format, is_matrix=is_fp8)


@dataclass(frozen=True, kw_only=True)
class Stage2Case(StageCase):
    op = "stage2"
    depths = ("I",)
    launch_fields = ("plan", "block_size_m", "out_mode", "sorted_rows", "reduce", "tile_config")

    D: int = Size(levels=(40, 64, 288), edges=(1, 16, *around(32, 64, 128, 256))).field(64)
    I: int = Size(least=32, step=MX_BLOCK, levels=DEPTH_LEVELS, edges=DEPTH_EDGES).field(128)
    doweight: bool = Boolean(option=True).field(True)
    out_mode: str = every("bf16", "atomic", "fp8", option=True).field("bf16")
    sorted_rows: bool = Boolean(option=True).field(False)
    reduce: bool = Boolean(option=True).field(True)
    plan: str | None = _PLAN.field(None)
    data: str = data_families("fine", "cancel", apart=("overflow",)).field("normal")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_route_out_width(self.out_mode, self.D)
        if self.out_mode == "atomic" and not self.reduce:
            raise UsageError("out_mode=atomic has no buffer of routes, so it needs reduce=1")
        if self.tiled_operands:
            raise UsageError(f"stage2 has a row for each slot of each token, so {self.a_format} has no blocks of rows")

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if values.get("plan") is None:
            return {}
        plan = _PLAN.plan_of(values["plan"])
        assert isinstance(plan, Stage2Plan)
        return {"block_size_m": plan.sort_block_m, "out_mode": plan.out_mode, "sorted_rows": plan.sorted_rows}

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        routes = {"token": self.T, "slot": self.top_k}
        out = Slot("out", {"token": self.T, "d": self.D}, self.plain_format, Role.RETURNED)
        if not self.reduce:
            out = replace(route_out_slot(self, self.D, self.out_mode, self.plain_format), role=Role.RETURNED)
        return *self.input_slots(routes, {"d": self.D}, {"i": self.I}, self.inter_dim_pad), out

    def objections(self) -> Iterator[str]:
        assert self.plan is not None
        yield from stage2_plan(self.plan).objections(self.D, self.I, self.inter_dim_pad)
        if self.bias:
            yield "it has no bias"
        yield from super().objections()

    def under_plans(self) -> Iterator[Self]:
        """A plan in another output mode will do, unless the case is about the buffer of routes."""
        for plan in self._plans():
            if plan.sort_block_m == self.block_size_m and (self.reduce or plan.reduce_width):
                depth = max(plan.block_k, rounded_up(self.I - self.inter_dim_pad, plan.block_k // 2))
                sizes = {"D": rounded_up(self.D, plan.block_n), "I": depth + self.inter_dim_pad}
                yield self.but(plan=plan.name, bias=False, expert_mask=False, **sizes)

    def tuning_variants(self, parameters: Collection[str]) -> list[Self]:
        variants = []
        for plan in self._plans() if "plan" in parameters else ():
            with suppress(UsageError):
                variants.append(self.but(plan=plan.name))
        return variants

    def _plans(self) -> list[Stage2Plan]:
        plans = (plan for plan in PLANS_BY_NAME.values() if isinstance(plan, Stage2Plan))
        return [plan for plan in plans if plan.sorted_rows == self.sorted_rows]

    @property
    def can_repeat(self) -> bool:
        return self.out_mode != "atomic" or self.top_k <= 2

    @property
    def by_sorted_row(self) -> tuple[str, ...]:
        return self.slots[0].names_by_row if self.sorted_rows else ()

    def is_meaningful(self) -> bool:
        needs_a_sum = self.data == "cancel" or self.extra == "nan_under_zero_gate"
        cancels = self.data != "cancel" or (self.doweight and self.top_k > 1)
        return super().is_meaningful() and cancels and (self.reduce or not needs_a_sum)

    def cost(self) -> Cost:
        return self.product_cost(self.routes, self.D, self.I, (self.T if self.reduce else self.routes) * self.D)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # One route and a short or exact sum leave one permitted answer: lost bits of a gate or the bias.
        for data in ("fine", "normal"):
            yield cls(T=40, top_k=1, I=32, data=data)
            yield cls(T=40, top_k=1, I=32, bias=True, data=data)
        yield cls(T=9, data="overflow")
        for data in ("rounding", "normal"):
            yield cls(T=24, E=16, top_k=16, I=32, data=data)
        for data in ("rounding", "positive", "normal"):
            yield cls(T=8, E=2, top_k=1, D=32, I=4128, routing="single", data=data)
        for out_mode in ("bf16", "fp8"):
            for data in ("rounding", "fine", "wide"):
                yield cls(T=40, I=32, out_mode=out_mode, reduce=False, data=data)
        for data in ("exact", "rounding", "normal"):
            yield from (cls(T=24, E=8, top_k=6, out_mode=out_mode, data=data) for out_mode in ("atomic", "fp8"))
        yield from cls._for_each_plan()
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, D=32, I=32, routing="ends", data="exact", block_size_m=128, sequence="cold")
        # Enough tiles along each axis to upset a grouped or remapped walk.
        yield cls(T=85, E=3, D=544, I=32, data="exact", block_size_m=16)
        yield cls(T=5, E=2, top_k=1, D=2336, I=32, data="exact")

        # For a GPU: the output, then the routes' buffer, past 2**31 elements; then a grid axis past 65,535.
        yield cls(T=530_000, E=2, top_k=1, D=4096, I=32, routing="ends", data="exact")
        yield cls(T=40_000, E=8, top_k=8, D=7168, I=32, data="exact")
        yield cls(T=530_000, E=16, top_k=4, D=32, I=32, data="exact")
        yield cls(T=40_000, E=8, top_k=8, D=7168, I=32, out_mode="fp8", data="exact")

    @classmethod
    def _for_each_plan(cls) -> Iterator[Self]:
        """One expert's routes spill into a second sort block. Every other plan takes its rows in sorted order."""
        by_row = cls(sorted_rows=True)._plans()
        for turn, spellings in enumerate(zip(STAGE2_PLANS, by_row, strict=True)):
            plan = spellings[turn % 2]
            case = cls.of(
                T=plan.sort_block_m + 3, E=3, top_k=3, D=plan.block_n, I=256, plan=plan.name, routing="single"
            )
            yield case.but(T=7, routing="uniform", I=416, inter_dim_pad=32)
            yield case.but(data="rounding", reduce=not plan.reduce_width)


OP = Op(
    Stage2Case,
    "moe_stage2",
    other_arguments=(*OPERAND_ARGUMENTS, "expert_map", "out"),
    conventions=(*OF_OUTPUTS, *OF_EPILOGUES, *OF_TOKEN_SUMS),
)
