"""An activation alone, with or without the quantisation of its result: its cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moeverify.cases.case import SORTED_FIELDS, Case, Cost, Role, Slot, call_sequences, with_other_levels
from moeverify.cases.domains import FormatName, Size, around, every
from moeverify.conventions import OF_QUANTIZERS
from moeverify.errors import UsageError
from moeverify.formats import format_named
from moeverify.ops import Op
from moeverify.ops.stage1 import ACTIVATION_FIELDS, Stage1Case, as_in_stage1, is_requantizable

_ELEMENTS_PER_STEP = 4096


@dataclass(frozen=True, kw_only=True)
class ActivationCase(Case):
    op = "activation"
    operands = ("z",)
    lacks = ("E", "top_k", "routing", "block_size_m", "strided", "extra", *SORTED_FIELDS)
    format_fields = ("dtype", "a_format")

    # Each row is a route of its own.
    E: int = with_other_levels("E", (), (), usual=1)
    top_k: int = with_other_levels("top_k", (), (), usual=1)
    I: int = Size(levels=(24, 64, 200), edges=(1, 8, *around(32, 128, 1024), 2880)).field(64)
    dtype: str = every("bf16", "fp16", "fp32", always_printed=True).field("bf16")
    # That of the result, if it is quantised.
    a_format: str = FormatName().field("")
    activation: str = as_in_stage1("activation")
    swiglu_limit: float | None = as_in_stage1("swiglu_limit")
    situ_beta: float = as_in_stage1("situ_beta")
    situ_linear_beta: float = as_in_stage1("situ_linear_beta")
    glu: bool = as_in_stage1("glu")
    data: str = every("normal", "wide", always_printed=True).field("normal")
    sequence: str = call_sequences().field("repeat")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._as_stage1()  # It checks the activation's fields.
        if self.a_format and not is_requantizable(self.a_format):
            raise UsageError(f"a result must have signed bytes, and scales for each row, unlike {self.a_format}")
        if self.I % self.step_of("I"):
            raise UsageError(f"{self.a_format} needs I to be a multiple of {self.step_of('I')}, not {self.I}")

    def _as_stage1(self) -> Stage1Case:
        return Stage1Case(**{name: getattr(self, name) for name in (*ACTIVATION_FIELDS, "glu")})

    def step_of(self, size: str) -> int:
        return format_named(self.format_pair[1]).step if size == "I" else 1

    @property
    def format_pair(self) -> list[str]:
        return [self.dtype, self.a_format or self.dtype]

    def in_formats(self, first: str, second: str) -> list[Self]:
        fmt = format_named(second)
        size = max(self.I, 2 * (fmt.block[1] or 0)) if self.is_default("I") else self.I
        return [self.but(dtype=first, a_format="" if first == second else second, I=-(-size // fmt.step) * fmt.step)]

    def is_meaningful(self) -> bool:
        return super().is_meaningful() and self._as_stage1().is_meaningful()

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        z = Slot("z", {"token": self.T, "gate and up": self.I * (1 + self.glu)}, self.dtype)
        return z, Slot("h", {"token": self.T, "i": self.I}, self.format_pair[1], Role.RETURNED)

    def cost(self) -> Cost:
        elements = self.T * self.I
        z, h = (format_named(name).nbytes(elements) for name in self.format_pair)
        return Cost(elements, z * (1 + self.glu), h, 0, 1 + self.T * max(self.I, 256) // _ELEMENTS_PER_STEP)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # In fp32 the bound is tight: a coarse activation, or one whose exponential overflows.
        for activation in cls.domains()["activation"].levels:
            yield from (cls(T=70, I=128, dtype="fp32", activation=activation, data=data) for data in ("normal", "wide"))

        # For a GPU: the input past 2**31 elements, then a grid axis past 65,535.
        yield cls(T=270_000, I=4096)
        yield cls(T=8_400_000, I=8)


OP = Op(
    ActivationCase,
    "moe_activation",
    other_arguments=("fnuz", "out"),
    routing_arguments=(),
    production_shapes=("T=128,I=2048", "T=32768,I=2880,activation=swiglu"),
    conventions=("out_holds", "gate_and_up", *OF_QUANTIZERS),
)
