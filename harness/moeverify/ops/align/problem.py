"""What an align kernel gets, and what it may return. The order within an expert is free."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.ops._layouts.problem import Breach, LayoutProblem, first_of
from moeverify.ops.align import AlignCase
from moeverify.ops.arguments import Arguments
from moeverify.ops.hypothesis import Hypothesis, Scene, convention
from moeverify.ops.problem import Expected
from moeverify.oracle.output import Array, Output, tensors_of
from moeverify.outcome import Cause
from moeverify.routing.routes import draw_routes
from moeverify_references import align_routes

_IDS = "sorted_token_ids"


class AlignProblem(LayoutProblem[AlignCase]):
    @classmethod
    def draw(cls, case: AlignCase, draws: Draws, fp8: torch.dtype) -> Self:
        return cls.of_routes(case, draw_routes(case, draws))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        case = cls.given_case(arguments, AlignCase)
        return cls.of_routes(case, arguments.routes(case))

    @property
    def sentinel(self) -> int:
        return self.case.routes

    def arrays(self) -> Sequence[Array]:
        length = self.case.routes + (self.case.E + self._has_dropped_blocks) * (self.case.block_size_m - 1)
        return *self.index_arrays(_IDS, "expert_ids", length), Array("num_tokens_post_padded", (1,), (torch.int32,))

    def reference(self) -> Sequence[Tensor]:
        if not self._has_dropped_blocks:
            return align_routes(self.routes.topk_ids, self.case.E, self.case.block_size_m)
        ids, buckets, total = align_routes(self._ids + 1, self.case.E + 1, self.case.block_size_m)
        return ids, (buckets - 1).clamp(min=-1), total

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        yield self.pads_full_blocks()
        words = "dropped routes fill leading blocks of expert -1"
        first = convention(self, Cause.DROPPED_ROUTES_USED, words, dropped_routes="first")
        assert isinstance(first.problem, AlignProblem)
        pairs = zip(tensors_of(scene.output), first.problem.arrays(), strict=True)
        if all(len(returned) >= array.shape[0] for returned, array in pairs):
            yield first

    @property
    def _has_dropped_blocks(self) -> bool:
        return self.conventions.dropped_routes == "first"

    @property
    def _ids(self) -> Tensor:
        """With -1 for every route that is dropped."""
        return self.routes.without(~self.routes.live).topk_ids

    def route_of(self, entry: int) -> tuple[int, int] | None:
        return divmod(entry, self.case.top_k) if 0 <= entry < self.case.routes else None

    def breaches(self, returned: Sequence[Tensor], reference: Sequence[Tensor], total: int) -> Iterator[Breach]:
        """An expert has as many rows as routes, so if each holds another of them, it has them all."""
        ids, wanted = returned[0][:total].long(), reference[0][:total].long()
        real = wanted != self.sentinel
        owners = torch.cat((self._ids.flatten().long(), ids.new_full((1,), -2)))
        known = torch.where((ids >= 0) & (ids < self.sentinel), ids, self.sentinel)
        for count, row in first_of(real & (owners[known] != owners[wanted])):
            detail = f"{self.row(_IDS, row, wanted)} holds {self.route(int(ids[row]))}"
            yield count, f"{count} rows of {_IDS} do not hold a route of their block's expert\n{detail}"
        yield from self.wrong_padding(ids, wanted)
        for count, row in first_of(real & ~torch.isin(wanted, ids)):
            copies = known.bincount()[known]
            twice = int((real & (copies > 1) & (owners[known] == owners[wanted[row]])).byte().argmax())
            detail = (
                f"{self.route(int(wanted[row]))}, is in no row; {_IDS}[{twice}] holds {self.route(int(ids[twice]))}"
            )
            yield count, f"{count} routes are lost, and others repeated in their place\n{detail}, as another row does"

    def differing_elements(self, first: Output, second: Output, expected: Expected) -> int:
        (ids, _, total), (other_ids, *_) = tensors_of(first), tensors_of(second)
        return int((ids[: int(total)] != other_ids[: int(total)]).sum())


PROBLEM = AlignProblem
