"""The one product behind `gemm`, both gradients, both stages and the layer, and the sums that follow it.

`experts` multiplies two operands expert by expert, in whatever formats they are. Their slots tell it which axis is
summed. `token_sums` adds up each token's routes, and `narrowing` has the ways that a kernel may lose bits in either.
`draws` makes the operands. This module has the cases whose formats a kernel may choose, and does not import torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from moeverify.cases.case import Case, Role
from moeverify.cases.domains import FormatName, TileConfig
from moeverify.errors import UsageError
from moeverify.formats import MX_BLOCK, Format, format_named, operand_format, plain_format

A8W4 = ("mxfp8", "mxfp4")


@dataclass(frozen=True, kw_only=True)
class ProductCase(Case):
    """Activations times the experts' weights. The defaults are those of the stages and the layer."""

    format_fields = ("a_format", "w_format")
    # The sizes along which it sums.
    depths: ClassVar[tuple[str, ...]]

    a_format: str = FormatName().field(A8W4[0])
    w_format: str = FormatName().field(A8W4[1])
    tile_config: str | None = TileConfig().field(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        a, w = map(format_named, self.formats)
        if a.has_zero_points:
            raise UsageError(f"a_format={a.name} has zero points, which only weights may have")
        for fmt, name in ((fmt, name) for fmt in (a, w) for name in self.depths):
            if getattr(self, name) % fmt.step:
                raise UsageError(f"{fmt.name} needs {name} to be a multiple of {fmt.step}, not {getattr(self, name)}")
        if self.sequence in ("permuted", "zero_padded") and self.tiled_operands:
            raise UsageError(f"sequence={self.sequence} moves rows, which in this format share their scales")

    @property
    def formats(self) -> tuple[str, str]:
        return self.a_format, self.w_format

    @property
    def plain_format(self) -> str:
        return plain_format(self.a_format)

    @property
    def needs_gates(self) -> bool:
        """Whether a field is set that means nothing without them."""
        return self.extra == "nan_under_zero_gate" or self.strided == "topk_weights" or self.data == "overflow"

    def step_of(self, size: str) -> int:
        return self._step_in(self.formats, size)

    def _step_in(self, formats: Sequence[str], size: str) -> int:
        return max([super().step_of(size), *(format_named(name).step for name in formats if size in self.depths)])

    def in_formats(self, first: str, second: str) -> list[Self]:
        """Sizes that were left at their defaults grow to span two blocks of scales. Scales are strided in turn."""
        sizes = {}
        for name, least in self.sizes_that_span(*map(operand_format, (first, second))).items():
            size, step = getattr(self, name), self._step_in((first, second), name)
            sizes[name] = -(-max(size, least if self.is_default(name) else 0) // step) * step
        case = self.but(a_format=first, w_format=second, **sizes)
        strided = (slot.names for slot in case.slots if slot.role is Role.INPUT and slot.name == case.strided)
        return [case, *(case.near(strided=name) for names in strided for name in names[1:])]

    def sizes_that_span(self, first: Format, second: Format) -> dict[str, int]:
        columns, rows = max(first.block[1] or 0, second.block[1] or 0), second.block[0] or 0
        return {name: 2 * columns if name in self.depths else rows + MX_BLOCK for name in self.dimensions()}

    def is_meaningful(self) -> bool:
        is_routing = self.strided in ("all", "topk_ids", "topk_weights")
        return super().is_meaningful() and (is_routing or any(self.strided in slot.names for slot in self.slots))
