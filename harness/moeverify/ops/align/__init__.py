"""Making the aligned routing layout, as moe_align_block_size does: its cases."""

from dataclasses import dataclass

from moeverify.cases.case import SORT_BLOCKS, SORTED_FIELDS
from moeverify.cases.domains import Choice, every
from moeverify.ops import Op
from moeverify.ops._layouts import LayoutCase
from moeverify.routing import PLAIN_ROUTING


@dataclass(frozen=True, kw_only=True)
class AlignCase(LayoutCase):
    op = "align"
    operands = ("topk_ids",)
    lacks = ("data", "strided", *SORTED_FIELDS)

    block_size_m: int = every(*SORT_BLOCKS, option=True).field(64)
    extra: str = Choice(choices=("none", "large_ids", "duplicate_ids")).field("none")


OP = Op(AlignCase, "moe_align", routing_arguments=PLAIN_ROUTING, conventions=("dropped_routes",))
