"""The router, which chooses each token's experts and gates from its logits: its cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moeverify.cases.case import SORTED_FIELDS, Case, Cost, Role, Slot, call_sequences, with_other_levels
from moeverify.cases.domains import Boolean, Choice, Integer, Real, around, every
from moeverify.errors import UsageError
from moeverify.formats import format_named
from moeverify.ops import Op

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")

_DATA = ("normal", "negative", "huge", "tied")
_LOGITS_PER_STEP = 4096


@dataclass(frozen=True, kw_only=True)
class RouterCase(Case):
    op = "router"
    operands = ("logits",)
    lacks = ("routing", "block_size_m", "extra", *SORTED_FIELDS)
    has_bounds = False
    format_fields = ("dtype", "dtype")

    E: int = with_other_levels(
        "E", (24, 64, 160), edges=(1, 2, 7, *around(32, 128, 256), 384, 513, 896, 1024), usual=32
    )
    top_k: int = with_other_levels("top_k", levels=(1, 2, 6), edges=(1, 3, 4, 5, 7, 8, 9, 10, 16, 17))
    dtype: str = every("fp32", "bf16", "fp16", always_printed=True).field("fp32")
    scoring: str = every(*SCORINGS, option=True).field("softmax")
    score_after_top_k: bool = Boolean(option=True).field(False)
    bias: bool = Boolean(option=True).field(False)
    num_groups: int = Integer(least=1, most=256, levels=(1, 4), edges=(2, 8), option=True).field(1)
    topk_groups: int = Integer(least=1, most=256, levels=(1, 3), option=True).field(1)
    renormalize: bool = Boolean(option=True).field(False)
    scaling_factor: float = Real(least=1e-3, most=1e3, levels=(1.0, 2.5), option=True).field(1.0)
    data: str = every(*_DATA, always_printed=True).field("normal")
    strided: str = Choice(choices=("all", "logits", "bias")).field("all")
    sequence: str = call_sequences().field("repeat")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_groups > 1 and (self.E % self.num_groups or 2 * self.num_groups > self.E):
            raise UsageError(f"E={self.E} does not make {self.num_groups} equal groups of two or more")
        if self.topk_groups > self.num_groups:
            raise UsageError(f"topk_groups={self.topk_groups} is more than num_groups={self.num_groups}")
        if self.top_k > (kept := self.E // self.num_groups * self.topk_groups):
            raise UsageError(f"top_k={self.top_k} is more than the {kept} experts of the groups that are kept")

    def is_meaningful(self) -> bool:
        return super().is_meaningful() and (self.bias or self.strided != "bias")

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        gates = Slot("topk_weights", {"token": self.T, "slot": self.top_k}, "fp32", Role.RETURNED)
        return Slot("logits", {"token": self.T, "e": self.E}, self.dtype), gates

    def cost(self) -> Cost:
        logits = self.T * self.E
        steps = 1 + logits * (self.top_k + self.num_groups) // _LOGITS_PER_STEP
        return Cost(logits, format_named(self.dtype).nbytes(logits), 8 * self.routes, 16 * logits, steps)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        """The routers of public models, and then one past them all."""
        biased = cls(scoring="sigmoid", bias=True, renormalize=True, scaling_factor=2.5)
        models = (
            cls(E=8, renormalize=True),
            cls(E=128, top_k=4, score_after_top_k=True),
            cls(E=512, top_k=10, renormalize=True),
            cls(E=160, top_k=6, num_groups=8, topk_groups=3, scaling_factor=16.0),
            biased.but(E=256, top_k=8, num_groups=8, topk_groups=4),
            biased.but(E=384, top_k=6, scoring="sqrtsoftplus"),
            biased.but(E=896, top_k=16),
            biased.but(E=1024, top_k=16, num_groups=16, topk_groups=5),
        )
        yield from (model.but(T=20, data=data) for model in models for data in _DATA)
        # Launchers change their tiles for a larger batch.
        yield from (model.but(T=300, dtype="bf16") for model in models[:5])
        yield cls(T=65_600, E=4)

        # For a GPU: the logits past 2**31 elements.
        yield cls(T=2_200_000, E=1024, dtype="bf16")


OP = Op(
    RouterCase,
    "moe_router",
    routing_arguments=("top_k", "num_experts"),
    production_shapes=(
        "T=16,E=128,top_k=8,renormalize=1",
        "T=8192,E=256,top_k=8,scoring=sigmoid,bias=1,num_groups=8,topk_groups=4,renormalize=1,scaling_factor=2.5",
    ),
    conventions=("out_dtype", "rounds_scores", "group_score"),
)
