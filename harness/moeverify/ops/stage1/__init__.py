"""Stage 1, the gate and up projections with their activation: its cases."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from moeverify.cases.case import Cost, Role, Slot
from moeverify.cases.domains import Boolean, Choice, Real, Size, every
from moeverify.conventions import OF_ACTIVATIONS, OF_EPILOGUES, OF_OUTPUTS, OF_QUANTIZERS
from moeverify.errors import UsageError
from moeverify.formats import MX_BLOCK, format_named, operand_format
from moeverify.ops import Op
from moeverify.ops._forward import OPERAND_ARGUMENTS
from moeverify.ops._stages import DEPTH_EDGES, DEPTH_LEVELS, PlanName, StageCase, rounded_up
from moeverify_kernels.opus_plans import STAGE1_PLANS, stage1_plan

ACTIVATION_FIELDS = ("activation", "swiglu_limit", "situ_beta", "situ_linear_beta")
_ACTIVATIONS = ("silu", "gelu", "swiglu", "situv2")
_PLAN = PlanName(find=stage1_plan)


def is_requantizable(name: str) -> bool:
    """Whether a result can come back in this format: its rows must stand alone, and be of signed bytes."""
    fmt = operand_format(name)
    return fmt.is_quantized and fmt.rows_stand_alone and fmt.packing == 1 and not fmt.zero_code


def as_in_stage1(name: str) -> Any:
    """A field of another op's case."""
    return Stage1Case.domains()[name].field(getattr(Stage1Case, name))


@dataclass(frozen=True, kw_only=True)
class Stage1Case(StageCase):
    op = "stage1"
    depths = ("D",)
    launch_fields = ("plan", "block_size_m", "tile_config")

    D: int = Size(least=32, step=MX_BLOCK, levels=DEPTH_LEVELS, edges=DEPTH_EDGES).field(128)
    I: int = Size(least=32, step=MX_BLOCK, levels=(32, 64, 160), edges=(32, 96, 128, 160, 224, 256, 288)).field(64)
    activation: str = every(*_ACTIVATIONS, on_request=("gelu_tanh", "relu2"), option=True).field("silu")
    swiglu_limit: float | None = Real(least=0, most=1e6, optional=True, levels=(None, 1.5, 10.0), option=True).field(
        None
    )
    situ_beta: float = Real(least=0.01, most=1000, levels=(4.0, 1.5), option=True).field(4.0)
    situ_linear_beta: float = Real(least=0.01, most=1000, levels=(25.0, 3.0), option=True).field(25.0)
    doweight: bool = Boolean(option=True).field(False)
    requantize: bool = Boolean(option=True).field(True)
    plan: str | None = _PLAN.field(None)
    # False for an ungated activation, whose weights have no up rows.
    glu: bool = Boolean(levels=(), option=True, declared=True).field(True)
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids", "scale_extremes")).field("none")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sequence == "linear" and (self.activation not in ("silu", "gelu") or self.swiglu_limit):
            raise UsageError("sequence=linear needs silu or gelu without a limit")
        if self.sequence == "linear" and not (self.glu and format_named(self.w_format).rows_stand_alone):
            raise UsageError("sequence=linear doubles the up rows, so it needs some, with scales of their own")
        if not self.glu and (self.activation in ("swiglu", "situv2") or self.swiglu_limit is not None):
            raise UsageError("glu=0 goes with neither swiglu, situv2 nor a limit")

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if values.get("plan") is None:
            return {} if is_requantizable(values.get("a_format", cls.a_format)) else {"requantize": False}
        return {"block_size_m": _PLAN.plan_of(values["plan"]).sort_block_m, "requantize": True}

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        axes = {"token": self.T, "slot": self.top_k, "i": self.I}
        h = Slot(
            "h",
            axes,
            self.a_format if self.requantize else self.plain_format,
            Role.RETURNED,
            padding=self.inter_dim_pad,
        )
        return *self.input_slots({"token": self.T}, {"gate and up": self.outputs}, {"d": self.D}), h

    @property
    def outputs(self) -> int:
        return 2 * self.I if self.glu else self.I

    def objections(self) -> Iterator[str]:
        assert self.plan is not None
        yield from stage1_plan(self.plan).objections(self.D, self.I, self.inter_dim_pad, self.E, self.T, self.top_k)
        if self.activation not in ("silu", "swiglu", "situv2"):
            yield f"it has no {self.activation}"
        if not self.glu:
            yield "its activation is gated"
        if self.doweight:
            yield "it applies no gates"
        yield from super().objections()

    def under_plans(self) -> Iterator[Self]:
        for plan in (plan for plan in STAGE1_PLANS if plan.sort_block_m == self.block_size_m):
            model_dim = rounded_up(self.D, plan.model_dim_step)
            inter_dim = rounded_up(self.I - self.inter_dim_pad, plan.inter_dim_step) + self.inter_dim_pad
            with suppress(UsageError):
                yield self.but(plan=plan.name, D=model_dim, I=inter_dim, doweight=False, expert_mask=False)

    def is_meaningful(self) -> bool:
        # aiter's kernels and its reference disagree on a limit for situv2, and on a limit of 0 for swiglu.
        if self.activation == "situv2":
            applies = self.swiglu_limit is None
        else:
            betas_are_unset = self.is_default("situ_beta") and self.is_default("situ_linear_beta")
            applies = betas_are_unset and (self.activation, self.swiglu_limit) != ("swiglu", 0)
        overflows = self.data == "constant" and self.plain_format == "fp16"
        return super().is_meaningful() and applies and not overflows

    def cost(self) -> Cost:
        return self.product_cost(self.T, self.outputs, self.D, self.routes * self.I)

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
        for plan in STAGE1_PLANS:
            yield cls.of(T=3, E=2, D=plan.model_dim_step, I=plan.inter_dim_step, plan=plan.name, data="rounding")
        # Token ids past 16 bits.
        yield cls(T=65_600, E=2, top_k=1, D=32, I=32, routing="ends", data="exact", block_size_m=128, sequence="cold")
        # Enough tiles along each axis to upset a grouped or remapped walk.
        yield cls(T=85, E=3, D=32, I=288, data="exact", block_size_m=16)
        yield cls(T=5, E=2, top_k=1, D=32, I=1184, data="exact")

        # For a GPU: the output past 2**32 elements, then a grid axis past 65,535.
        yield cls(T=131_072, E=8, top_k=8, D=32, I=4128, routing="ends", data="exact")
        yield cls(T=530_000, E=16, top_k=4, D=32, I=32, data="exact")


OP = Op(
    Stage1Case,
    "moe_stage1",
    other_arguments=(*OPERAND_ARGUMENTS, "expert_map", "out"),
    conventions=(*OF_OUTPUTS, *OF_EPILOGUES, *OF_ACTIVATIONS, *OF_QUANTIZERS),
)
