"""What the cases of the two gradients of a gated product share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from moeverify.cases.case import Role, Slot, data_families, sort_blocks
from moeverify.cases.domains import Boolean, Choice, FormatName, Size, around, every
from moeverify.errors import UsageError
from moeverify.formats import format_named, plain_format
from moeverify.product import ProductCase
from moeverify.routing import names_gates

PRODUCTION_SHAPES = (
    "T=4096,E=8,top_k=2,N=7168,K=2048",
    "T=16384,E=8,top_k=2,N=7168,K=2048",
    "T=4096,E=64,top_k=6,N=2048,K=7168",
    "T=8192,E=256,top_k=8,N=512,K=7168",
)
_WIDTH_EDGES = (1, 8, *around(16, 32, 64, 128, 256))


@dataclass(frozen=True, kw_only=True)
class GradientCase(ProductCase):
    """The forward product takes a row of K inputs to N outputs, so an expert's weights are [N, K]."""

    N: int = Size(levels=(24, 64, 200), edges=_WIDTH_EDGES).field(64)
    K: int = Size(levels=(40, 128, 161), edges=_WIDTH_EDGES).field(64)
    dtype: str = every("bf16", "fp16", "fp32", always_printed=True).field("bf16")
    # Those of grad and of the other operand, if not `dtype`.
    a_format: str = FormatName().field("")
    w_format: str = FormatName().field("")
    gated: bool = Boolean().field(True)
    grad_per_route: bool = Boolean(option=True).field(False)
    input_per_route: bool = Boolean(option=True).field(False)
    data: str = replace(data_families("cancel", apart=("overflow",)), on_request=("fine",)).field("normal")
    block_size_m: int = sort_blocks().field(64)
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids", "nan_under_zero_gate")).field("none")

    def __post_init__(self) -> None:
        super().__post_init__()
        for fmt in map(format_named, self.format_pair):
            if fmt.packing > 1 or fmt.zero_code:
                raise UsageError(f"the operands of {self.op} are floats or signed bytes, and not {fmt.name}")
        if self.data == ("cancel" if self.has_own_formats else "fine"):
            raise UsageError(f"data={self.data} does not go with {' and '.join(self.format_pair)}")

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"dtype": plain_format(values["a_format"])} if values.get("a_format") else {}

    @property
    def grad_rows(self) -> int:
        return self.routes if self.grad_per_route else self.T

    @property
    def input_rows(self) -> int:
        return self.routes if self.input_per_route else self.T

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "fp32" else 2

    @property
    def format_pair(self) -> list[str]:
        return [self.a_format or self.dtype, self.w_format or self.dtype]

    @property
    def has_own_formats(self) -> bool:
        return bool(self.a_format or self.w_format)

    def row_slot(self, name: str, axis: str, per_route: bool, format: str, role: Role = Role.INPUT) -> Slot:
        rows = {"token": self.T, "slot": self.top_k} if per_route else {"token": self.T}
        return Slot(name, {**rows, axis: getattr(self, axis.upper())}, format, role, is_matrix=True)

    def in_formats(self, first: str, second: str) -> list[Self]:
        if first == second and not format_named(first).is_quantized:
            return [self.but(dtype=first)]
        # Quantised terms cannot be made to cancel, so those cases try exact codes under scales that have every bit.
        return [case.but(data="fine") if case.data == "cancel" else case for case in super().in_formats(first, second)]

    def is_meaningful(self) -> bool:
        per_route_is_inert = self.top_k == 1 and (self.grad_per_route or self.input_per_route)
        if self.extra == "nan_under_zero_gate" and any(format_named(name).is_integer for name in self.formats):
            return False
        return super().is_meaningful() and not per_route_is_inert and (self.gated or not self.needs_gates)

    def fitted_to(self, parameters: Collection[str]) -> list[Self]:
        return [self if names_gates(parameters) else self.but(gated=False)]
