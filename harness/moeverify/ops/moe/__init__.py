"""The whole A8W4 layer, from bf16 input: its cases."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, Self

from moeverify.cases.case import (
    SORTED_FIELDS,
    Cost,
    Role,
    Slot,
    call_sequences,
    routings,
    strided_operands,
    with_other_levels,
)
from moeverify.cases.domains import Boolean, Choice, Integer, Size, every
from moeverify.formats import FORMATS, MX_BLOCK
from moeverify.ops import Op
from moeverify.ops.stage1 import ACTIVATION_FIELDS, Stage1Case
from moeverify.ops.stage2 import Stage2Case
from moeverify.product import ProductCase

# Each step's own suite tries its tiles' edges, so a few sizes will do to show that the steps agree.
_WIDTH = Size(least=32, step=MX_BLOCK, levels=(32, 64, 160), edges=(96, 288, 384))
_SHARED_FIELDS = ("T", "E", "top_k", "D", "I", "inter_dim_pad", "routing", "data", "block_size_m", "extra", "seed")


def _as_in_stage1(name: str) -> Any:
    return Stage1Case.domains()[name].field(getattr(Stage1Case, name))


@dataclass(frozen=True, kw_only=True)
class MoeCase(ProductCase):
    op = "moe"
    operands = ("x", "w1", "w1_scale", "w2", "w2_scale")
    lacks = SORTED_FIELDS

    T: int = with_other_levels("T", levels=(1, 19, 70), edges=(0, 1, 16, 17, 129))
    E: int = with_other_levels("E", levels=(1, 3, 8), edges=(1, 65, 896))
    top_k: int = with_other_levels("top_k", levels=(1, 2, 6), edges=(1, 3, 16))
    D: int = _WIDTH.field(64)
    I: int = _WIDTH.field(64)
    activation: str = _as_in_stage1("activation")
    swiglu_limit: float | None = _as_in_stage1("swiglu_limit")
    situ_beta: float = _as_in_stage1("situ_beta")
    situ_linear_beta: float = _as_in_stage1("situ_linear_beta")
    bias1: bool = Boolean(option=True).field(False)
    bias2: bool = Boolean(option=True).field(False)
    doweight_stage1: bool = Boolean(option=True).field(False)
    inter_dim_pad: int = Integer(most=1 << 20, step=MX_BLOCK, levels=(0, 32), option=True).field(0)
    intermediates: bool = Boolean(option=True).field(True)
    routing: str = routings().field("uniform")
    data: str = every("exact", "rounding", "normal", "wide", always_printed=True).field("normal")
    strided: str = strided_operands(*operands, "bias1", "bias2").field("all")
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids")).field("none")
    sequence: str = call_sequences("linear", "zero_padded", "permuted").field("repeat")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stage2()  # It checks the padding.

    def stage1(self) -> Stage1Case:
        fields = {name: getattr(self, name) for name in (*_SHARED_FIELDS, *ACTIVATION_FIELDS)}
        return Stage1Case(**fields, w_format=self.w_format, bias=self.bias1, doweight=self.doweight_stage1)

    def stage2(self) -> Stage2Case:
        fields = {name: getattr(self, name) for name in _SHARED_FIELDS}
        return Stage2Case(**fields, w_format=self.w_format, bias=self.bias2, doweight=not self.doweight_stage1)

    @property
    def own_formats(self) -> tuple[str, str]:
        return "mxfp8", "mxfp4"

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The stages' weights and biases have their stage's number in their names."""
        x = Slot("x", {"token": self.T, "d": self.D}, "bf16")
        of_experts = []
        for number, stage in (("1", self.stage1()), ("2", self.stage2())):
            of_experts += [replace(slot, name=slot.name + number) for slot in stage.slots if "expert" in slot.axes]
        return x, *of_experts, replace(x, name="out", role=Role.RETURNED)

    @property
    def has_one_answer(self) -> bool:
        """Even on exact data, a rounding to bf16 before MXFP8 may change a code."""
        return False

    def is_meaningful(self) -> bool:
        strides_nothing = self.strided in ("bias1", "bias2") and not getattr(self, self.strided)
        return super().is_meaningful() and not strides_nothing and self.stage1().is_meaningful()

    def cost(self) -> Cost:
        first, second = self.stage1().cost(), self.stage2().cost()
        both = Cost(*map(sum, zip(astuple(first), astuple(second), strict=True)))
        inputs = 2 * self.T * self.D + FORMATS[self.formats[1]].nbytes(3 * self.E * self.D * self.I)
        return Cost(both.flops, inputs, second.output_bytes, both.scratch_bytes + 2 * first.output_bytes, both.steps)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        for intermediates in (True, False):
            # Stage 2 must not read what stage 1 left unwritten: dropped routes' rows, and padded columns.
            yield cls(I=160, inter_dim_pad=32, routing="dropped", data="exact", intermediates=intermediates)
            yield cls(T=8, E=2, top_k=1, D=1056, I=544, routing="single", intermediates=intermediates)

        # For a GPU: the input and the output past 2**31 elements, then a grid axis past 65,535.
        yield cls(T=530_000, E=2, top_k=1, D=4096, I=32, routing="ends", data="exact")
        yield cls(T=530_000, E=16, top_k=4, D=32, I=32, data="exact")


OP = Op(MoeCase, "moe_layer", other_arguments=("fnuz",))
