"""What the problems of the two routing layouts share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor

from moeverify.ops._layouts import LayoutCase
from moeverify.ops.arguments import Arguments
from moeverify.ops.exact import Differences, ExactProblem
from moeverify.ops.hypothesis import Hypothesis, varied
from moeverify.ops.problem import Baseline
from moeverify.oracle.output import Array
from moeverify.outcome import Cause
from moeverify.routing.routes import Routes

LayoutCaseType = TypeVar("LayoutCaseType", bound=LayoutCase)
# How many entries break one rule, and the complaint about the first.
Breach = tuple[int, str]


class LayoutProblem(ExactProblem[LayoutCaseType]):
    """Its arrays have the ids first, the blocks' experts last but one, and the padded total last."""

    @classmethod
    def of_routes(cls, case: LayoutCaseType, routes: Routes, **operands: Tensor) -> Self:
        return cls(case, routes, operands, routes.topk_weights.new_zeros(()))

    @staticmethod
    def given_case(arguments: Arguments, case_type: type[LayoutCaseType]) -> LayoutCaseType:
        tokens, top_k = arguments.tensor("topk_ids", (None, None), torch.int32, torch.int64, torch.int16).shape
        return arguments.case(case_type, T=tokens, E=arguments.count("num_experts"), top_k=top_k)

    @abstractmethod
    def route_of(self, entry: int) -> tuple[int, int] | None:
        """The (token, slot) for which an id stands."""

    @abstractmethod
    def breaches(self, returned: Sequence[Tensor], reference: Sequence[Tensor], total: int) -> Iterator[Breach]:
        """Of the rules for the rows below `total`. Only the first is asked for."""

    @property
    @abstractmethod
    def sentinel(self) -> int: ...

    def index_arrays(self, ids: str, experts: str, length: int) -> tuple[Array, Array]:
        blocks = -(-length // self.case.block_size_m)
        return Array(ids, (length,), (torch.int32,), True), Array(experts, (blocks,), (torch.int32,), True)

    def compared(self, returned: Sequence[Tensor]) -> Differences:
        """The total and the block map come first, because an error in either misplaces all that follows."""
        reference = self.reference()
        total = int(reference[-1][0])
        blocks = total // self.case.block_size_m
        elements = total * (len(reference) - 2) + blocks + len(reference[-1])
        wrong_blocks = list(self._wrong_blocks(returned[-2][:blocks], reference[-2][:blocks], reference[0]))
        checks = (
            self._wrong_total(int(returned[-1][0]), total, wrong_blocks),
            wrong_blocks,
            self.breaches(returned, reference, total),
        )
        return Differences(elements, *next((breach for check in checks for breach in check), (0, None)))

    def route(self, entry: int) -> str:
        """An id in words."""
        if (route := self.route_of(entry)) is None:
            return "padding" if entry == self.sentinel else f"{entry}, which is neither a route nor the sentinel"
        expert = int(self.routes.topk_ids[route])
        goes = f"which goes to expert {expert}" if 0 <= expert < self.case.E else f"whose id {expert} drops it"
        return "token {}, slot {}, ".format(*route) + goes

    def row(self, name: str, row: int, reference_ids: Tensor) -> str:
        """A sorted row in words. Each block begins with a route, which tells whose it is."""
        first = self.route_of(int(reference_ids[row - row % self.case.block_size_m]))
        return f"{name}[{row}], in a block of expert {int(self.routes.topk_ids[first])},"

    def wrong_padding(self, ids: Tensor, reference_ids: Tensor) -> Iterator[Breach]:
        name = self.arrays()[0].name
        for count, row in first_of((reference_ids == self.sentinel) & (ids != self.sentinel)):
            detail = f"{self.row(name, row, reference_ids)} holds {self.route(int(ids[row]))}"
            yield count, f"{count} padding rows of {name} do not hold the sentinel {self.sentinel}\n{detail}"

    def pads_full_blocks(self) -> Hypothesis:
        """The guess that a count is rounded up as (count / block + 1) * block."""
        counts, block = (
            self.routes.topk_ids[self.routes.live].long().bincount(minlength=self.case.E),
            self.case.block_size_m,
        )
        totals = {int(((each // block + 1) * block).sum()) for each in (counts, counts[counts > 0])}
        totals.discard(int(self.reference()[-1][0]))
        fitting = varied(self, accepts=lambda _, returned: int(returned[-1][0]) in totals)
        return Hypothesis(Cause.WRONG_PADDING, "an expert whose routes fill whole blocks gets one more", fitting)

    def baseline(self) -> Baseline:
        ids = self.routes.topk_ids.flatten()
        return Baseline("a stable sort of the ids alone, with no padding", lambda: ids.sort(stable=True))

    def _wrong_total(self, found: int, total: int, wrong_blocks: list[Breach]) -> Iterator[Breach]:
        if found != total:
            routes = f"each expert's routes, padded to a multiple of {self.case.block_size_m}, take {total} rows"
            details = (complaint.splitlines()[-1] for _, complaint in wrong_blocks)
            yield 1, "\n".join([f"{self.arrays()[-1].name}[0] is {found}, but {routes}", *details])

    def _wrong_blocks(self, experts: Tensor, wanted: Tensor, reference_ids: Tensor) -> Iterator[Breach]:
        name = self.arrays()[-2].name
        for count, block in first_of(experts != wanted):
            begins = self.route(int(reference_ids[block * self.case.block_size_m]))
            detail = f"{name}[{block}] is {int(experts[block])}, not {int(wanted[block])}: that block is for {begins}"
            yield count, f"{count} of {len(wanted)} blocks have the wrong expert\n{detail}"


def first_of(wrong: Tensor) -> Iterator[tuple[int, int]]:
    """(how many, the first), if there are any."""
    if count := int(wrong.sum()):
        yield count, int(wrong.byte().argmax())
