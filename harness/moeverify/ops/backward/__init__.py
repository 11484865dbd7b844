"""A whole unquantised layer with its backward pass: its cases."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moeverify.cases.case import Case, Cost, Role, Slot, call_sequences, strided_operands, tiles, with_other_levels
from moeverify.cases.domains import Choice, Size, every
from moeverify.formats import format_named
from moeverify.ops import Op
from moeverify.ops.stage1 import as_in_stage1
from moeverify.routing import forms_named

# Each product's own suite tries its tiles' edges, so a few sizes will do to show that they agree.
_WIDTH = Size(levels=(32, 72, 160), edges=(8, 33, 128, 264))


@dataclass(frozen=True, kw_only=True)
class BackwardCase(Case):
    op = "backward"
    operands = ("x", "w1", "w2", "grad")
    differentiated = ("x", "w1", "w2", "topk_weights")
    lacks = ("sentinel", "tail", "order", "block_size_m")
    format_fields = ("dtype", "dtype")
    glu = True

    T: int = with_other_levels("T", levels=(1, 19, 70), edges=(0, 1, 16, 17, 129))
    E: int = with_other_levels("E", levels=(1, 3, 8), edges=(1, 65, 257))
    top_k: int = with_other_levels("top_k", levels=(1, 2, 6), edges=(1, 3, 16))
    D: int = _WIDTH.field(64)
    I: int = _WIDTH.field(64)
    dtype: str = every("bf16", "fp16", "fp32", always_printed=True).field("bf16")
    activation: str = every("silu", "gelu", "swiglu", on_request=("gelu_tanh", "relu2"), option=True).field("silu")
    swiglu_limit: float | None = as_in_stage1("swiglu_limit")
    data: str = every("normal", "wide", always_printed=True).field("normal")
    strided: str = strided_operands(*operands).field("all")
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids")).field("none")
    sequence: str = call_sequences().field("repeat")

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        rows = {"token": self.T, "d": self.D}
        return (
            Slot("x", rows, self.dtype),
            Slot("w1", {"expert": self.E, "gate and up": 2 * self.I, "d": self.D}, self.dtype),
            Slot("w2", {"expert": self.E, "d": self.D, "i": self.I}, self.dtype),
            Slot("grad", rows, self.dtype),
            Slot("out", rows, self.dtype, Role.RETURNED),
        )

    @property
    def formats(self) -> tuple[str, str]:
        return self.dtype, self.dtype

    def obstacle_for(self, parameters: Collection[str]) -> str | None:
        if "topk_weights" not in parameters:
            return "the kernel has no parameter `topk_weights`, whose gradient is judged"
        if any(form.sorts_operands(parameters) or form.sorts_result(parameters) for form in forms_named(parameters)):
            return "a layer takes and returns a row for each token, so it must name gather_index and scatter_index"
        return None

    def cost(self) -> Cost:
        weights, size = 3 * self.D * self.I, format_named(self.dtype).nbytes
        tensors = size(2 * self.T * self.D + self.E * weights)
        scratch = 4 * self.routes * (2 * self.D + 6 * self.I)
        steps = (3 * self.sorted_blocks + self.E) * 3 * tiles(self.D) * tiles(self.I)
        return Cost(6 * self.routes * weights, tensors, tensors, scratch, steps)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        # In fp32 the bounds are tight: a coarse derivative.
        yield from (cls(dtype="fp32", activation=name) for name in cls.domains()["activation"].levels)
        # Long sums over an expert's routes, and then over each width.
        yield cls(T=600, E=2, top_k=1, D=32, I=32, routing="hot")
        yield cls(T=8, E=2, D=1056, I=544)

        # For a GPU: the routes' rows, and then the weights, past 2**31 elements.
        yield cls(T=40_000, E=8, top_k=8, D=7168, I=32, routing="ends")
        yield cls(T=40, E=132, D=4096, I=2048)


OP = Op(
    BackwardCase,
    "moe_backward",
    production_shapes=("T=16,E=128,top_k=8,D=2048,I=768", "T=4096,E=128,top_k=8,D=2048,I=768"),
    conventions=("gate_and_up",),
)
