"""The whole layer, from unquantised input: its cases."""

from collections.abc import Collection, Iterator, Mapping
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
from moeverify.conventions import OF_ACTIVATIONS, OF_EPILOGUES, OF_OUTPUTS, OF_QUANTIZERS, OF_TOKEN_SUMS
from moeverify.errors import UsageError
from moeverify.formats import MX_BLOCK, format_named
from moeverify.ops import Op
from moeverify.ops.stage1 import ACTIVATION_FIELDS, Stage1Case, as_in_stage1, is_requantizable
from moeverify.ops.stage2 import Stage2Case
from moeverify.product import ProductCase

# Each step's own suite tries its tiles' edges, so a few sizes will do to show that the steps agree.
_WIDTH = Size(least=32, step=MX_BLOCK, levels=(32, 64, 160), edges=(96, 288, 384))
_SHARED_FIELDS = ("T", "E", "top_k", "D", "I", "inter_dim_pad", "routing", "data", "block_size_m", "extra", "seed")
_STAGE1_FIELDS = (*ACTIVATION_FIELDS, "glu")
_TENSORS = ("", "_scale", "_zero", "_global_scale")
# A kernel may name any of these. Those that the formats lack are None.
OPERAND_ARGUMENTS = (*(f"w{stage}{suffix}" for stage in "12" for suffix in _TENSORS), "bias1", "bias2")


@dataclass(frozen=True, kw_only=True)
class MoeCase(ProductCase):
    op = "moe"
    operands = ("x", "w1", "w1_scale", "w2", "w2_scale")
    lacks = SORTED_FIELDS
    depths = ("D", "I")
    launch_fields = ("tile_config",)

    T: int = with_other_levels("T", levels=(1, 19, 70), edges=(0, 1, 16, 17, 129))
    E: int = with_other_levels("E", levels=(1, 3, 8), edges=(1, 65, 896))
    top_k: int = with_other_levels("top_k", levels=(1, 2, 6), edges=(1, 3, 16))
    D: int = _WIDTH.field(64)
    I: int = _WIDTH.field(64)
    activation: str = as_in_stage1("activation")
    swiglu_limit: float | None = as_in_stage1("swiglu_limit")
    situ_beta: float = as_in_stage1("situ_beta")
    situ_linear_beta: float = as_in_stage1("situ_linear_beta")
    glu: bool = as_in_stage1("glu")
    bias1: bool = Boolean(option=True).field(False)
    bias2: bool = Boolean(option=True).field(False)
    doweight_stage1: bool = Boolean(option=True).field(False)
    inter_dim_pad: int = Integer(most=1 << 20, step=MX_BLOCK, levels=(0, 32), option=True).field(0)
    intermediates: bool = Boolean(option=True).field(True)
    num_local_tokens: bool = Boolean(levels=(), option=True).field(False)
    routing: str = routings().field("uniform")
    data: str = every("exact", "rounding", "normal", "wide", always_printed=True).field("normal")
    strided: str = strided_operands(*operands, "bias1", "bias2", in_some_formats=("w1_zero", "w2_zero")).field("all")
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids")).field("none")
    sequence: str = call_sequences("linear", "zero_padded", "permuted").field("repeat")

    def __post_init__(self) -> None:
        super().__post_init__()
        fmt = format_named(self.a_format)
        if fmt.has_tiled_scales or fmt.has_global_scale or fmt.zero_code or fmt.block == (None, 1):
            kinds = "a float, MXFP8, MXFP4, or signed with a scale for the tensor, a row or part of a row"
            raise UsageError(f"a layer's activations are {kinds}, and not {fmt.name}")
        if fmt.block[0] is None and self.sequence == "zero_padded":
            raise UsageError(f"sequence=zero_padded adds tokens, which in {fmt.name} may change every scale")
        self.stage1()
        self.stage2()  # They check their own fields.

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {} if is_requantizable(values.get("a_format", cls.a_format)) else {"intermediates": False}

    def stage1(self) -> Stage1Case:
        fields = {name: getattr(self, name) for name in (*_SHARED_FIELDS, *self.format_fields, *_STAGE1_FIELDS)}
        return Stage1Case.of(**fields, bias=self.bias1, doweight=self.doweight_stage1)

    def stage2(self) -> Stage2Case:
        fields = {name: getattr(self, name) for name in (*_SHARED_FIELDS, *self.format_fields)}
        return Stage2Case(**fields, bias=self.bias2, doweight=not self.doweight_stage1)

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The stages' weights and biases have their stage's number in their names."""
        x = Slot("x", {"token": self.T, "d": self.D}, self.plain_format)
        of_experts = []
        for number, stage in (("1", self.stage1()), ("2", self.stage2())):
            of_experts += [replace(slot, name=slot.name + number) for slot in stage.slots if "expert" in slot.axes]
        return x, *of_experts, replace(x, name="out", role=Role.RETURNED)

    @property
    def has_one_answer(self) -> bool:
        """Even on exact data, a rounding to bf16 before MXFP8 may change a code."""
        return False

    def fitted_to(self, parameters: Collection[str]) -> list[Self]:
        return self.with_or_without("num_local_tokens", parameters)

    def is_meaningful(self) -> bool:
        return super().is_meaningful() and self.stage1().is_meaningful()

    def cost(self) -> Cost:
        first, second = self.stage1().cost(), self.stage2().cost()
        both = Cost(*map(sum, zip(astuple(first), astuple(second), strict=True)))
        weights = self.E * self.D * (self.stage1().outputs + self.I)
        inputs = format_named(self.plain_format).nbytes(self.T * self.D) + format_named(self.w_format).nbytes(weights)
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


OP = Op(
    MoeCase,
    "moe_layer",
    other_arguments=(*OPERAND_ARGUMENTS, "fnuz", "expert_map", "out"),
    conventions=(*OF_OUTPUTS, *OF_TOKEN_SUMS, *OF_EPILOGUES, *OF_ACTIVATIONS, *OF_QUANTIZERS),
)
