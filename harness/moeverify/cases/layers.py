"""The shape of a MoE layer, the cases for it and its steps, and what a table of such shapes gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from moeverify.cases.case import SORT_BLOCKS, Case
from moeverify.errors import UsageError

MOST_CASE_BYTES = 1 << 40

_MOST_LISTED = 20


@dataclass(frozen=True)
class Shapes:
    cases: list[Case]
    # A sentence for each kind of row that was or may be passed over.
    remarks: list[str]


def require_affordable(case: Case) -> None:
    cost = case.cost()
    size = cost.operand_bytes + cost.output_bytes
    if size > MOST_CASE_BYTES:
        raise UsageError(f"{case.op} takes {size >> 30} GiB, beyond the limit of {MOST_CASE_BYTES >> 30} for a case")


def some_of(places: Sequence[object]) -> str:
    return ", ".join(map(str, places[:_MOST_LISTED])) + (", ..." if len(places) > _MOST_LISTED else "")


@dataclass(frozen=True)
class Layer:
    model_dim: int
    inter_dim: int
    experts: int
    top_k: int
    activation: str = "silu"
    bias: bool = False
    doweight_stage1: bool = False

    def case_ids(self, tokens: int, sort_block: int | None = None, data: str = "normal") -> list[str]:
        """Those of the two stages."""
        block = sort_block or self.sort_block(tokens)
        shared = (
            f"T={tokens},E={self.experts},top_k={self.top_k},D={self.model_dim},I={self.inter_dim},"
            f"bias={self.bias},block_size_m={block},data={data}"
        )
        return [
            f"stage1:{shared},activation={self.activation},doweight={self.doweight_stage1}",
            f"stage2:{shared},doweight={not self.doweight_stage1}",
        ]

    def product_case_ids(self, tokens: int) -> list[str]:
        """Those of its two products alone."""
        shared = f"gemm:{self._routing(tokens)},bias={self.bias}"
        return [
            f"{shared},N={2 * self.inter_dim},K={self.model_dim}",
            f"{shared},N={self.model_dim},K={self.inter_dim},doweight=1,input_per_route={self.top_k > 1}",
        ]

    def whole_case_id(self, tokens: int, data: str = "normal") -> str:
        return (
            f"moe:{self._routing(tokens)},D={self.model_dim},I={self.inter_dim},activation={self.activation},"
            f"bias1={self.bias},bias2={self.bias},doweight_stage1={self.doweight_stage1},data={data}"
        )

    def preparing_case_ids(self, tokens: int) -> list[str]:
        """Those of what comes before stage 1."""
        return [
            f"align:{self._routing(tokens)}",
            f"sort:{self._routing(tokens)}",
            f"quantize:T={tokens},K={self.model_dim}",
        ]

    def _routing(self, tokens: int) -> str:
        return f"T={tokens},E={self.experts},top_k={self.top_k},block_size_m={self.sort_block(tokens)}"

    def sort_block(self, tokens: int) -> int:
        """The smallest that holds an average expert's routes."""
        per_expert = tokens * self.top_k / max(1, self.experts)
        return next((block for block in SORT_BLOCKS if block >= per_expert), SORT_BLOCKS[-1])
