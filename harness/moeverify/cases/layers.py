"""The shape of an A8W4 MoE layer, and the cases for its two stages."""

from dataclasses import dataclass

from moeverify.cases.case import SORT_BLOCKS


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
        """With no sort block given, it is the smallest that holds an average expert's routes."""
        per_expert = tokens * self.top_k / max(1, self.experts)
        block = sort_block or next((block for block in SORT_BLOCKS if block >= per_expert), SORT_BLOCKS[-1])
        shared = (
            f"T={tokens},E={self.experts},top_k={self.top_k},D={self.model_dim},I={self.inter_dim},"
            f"bias={self.bias},block_size_m={block},data={data}"
        )
        return [
            f"stage1:{shared},activation={self.activation},doweight={self.doweight_stage1}",
            f"stage2:{shared},doweight={not self.doweight_stage1}",
        ]
