"""What the cases of `gemm` and the two stages share: activations times an expert's weights, a bias and a gate."""

from collections.abc import Iterator
from dataclasses import dataclass

from moeverify.cases.case import Cost, Slot, data_families, strided_operands, tiles
from moeverify.cases.domains import Boolean
from moeverify.formats import format_named
from moeverify.product import ProductCase

# A kernel may name any of these. Those that the formats lack are None.
OPERAND_ARGUMENTS = ("a", "a_scale", "a_global_scale", "w", "w_scale", "w_zero", "w_global_scale", "bias")


@dataclass(frozen=True, kw_only=True)
class ForwardCase(ProductCase):
    bias: bool = Boolean(option=True).field(False)
    doweight: bool
    data: str = data_families("fine").field("normal")
    strided: str = strided_operands("a", "a_scale", "w", "w_scale", "bias", in_some_formats=("w_zero",)).field("all")

    def input_slots(
        self, rows: dict[str, int], outputs: dict[str, int], depth: dict[str, int], padding: int = 0
    ) -> Iterator[Slot]:
        yield Slot("a", rows | depth, self.a_format, padding=padding)
        yield Slot("w", {"expert": self.E} | outputs | depth, self.w_format, padding=padding)
        if self.bias:
            yield Slot("bias", {"expert": self.E} | outputs, "fp32")

    def is_meaningful(self) -> bool:
        return super().is_meaningful() and (self.doweight or not self.needs_gates)

    def product_cost(self, rows: int, outputs: int, depth: int, output_elements: int) -> Cost:
        a_format, w_format = map(format_named, self.formats)
        return Cost(
            flops=2 * self.routes * outputs * depth,
            operand_bytes=a_format.nbytes(rows * depth) + w_format.nbytes(self.E * outputs * depth),
            output_bytes=format_named(self.plain_format).nbytes(output_elements),
            scratch_bytes=4 * self.routes * outputs,
            steps=(self.sorted_blocks * tiles(depth) + self.E // 4) * tiles(outputs),
        )
