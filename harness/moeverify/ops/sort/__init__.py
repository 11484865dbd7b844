"""Making the packed routing layout, as moe_sorting does: its cases."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

from moeverify.cases.case import SORT_BLOCKS, SORTED_FIELDS
from moeverify.cases.domains import Boolean, Choice, every
from moeverify.errors import UsageError
from moeverify.ops import Op
from moeverify.ops._layouts import LayoutCase
from moeverify.routing import PACKED, PLAIN_ROUTING


@dataclass(frozen=True, kw_only=True)
class SortCase(LayoutCase):
    op = "sort"
    operands = ("topk_ids", "topk_weights")
    lacks = ("data", *SORTED_FIELDS)

    expert_mask: bool = Boolean(option=True).field(False)
    num_local_tokens: bool = Boolean(levels=(), option=True).field(False)
    block_size_m: int = every(*SORT_BLOCKS, option=True).field(32)
    # aiter's kernel and its reference disagree on a token that names an expert twice.
    extra: str = Choice(choices=("none", "large_ids")).field("none")

    def __post_init__(self) -> None:
        super().__post_init__()
        if obstacle := PACKED.obstacle(self):
            raise UsageError(f"{obstacle}, not top_k={self.top_k}")

    def fitted_to(self, parameters: Collection[str]) -> list[Self]:
        return self.with_or_without("num_local_tokens", parameters)

    @classmethod
    def special_cases(cls) -> Iterator[Self]:
        yield from super().special_cases()
        for experts in (70, 1025):
            yield cls(T=200, E=experts, top_k=8, expert_mask=True, routing="dropped", block_size_m=16)


OP = Op(SortCase, "moe_sort", routing_arguments=PLAIN_ROUTING)
