"""What a sort kernel gets, and what it must return. Below the padded total, every entry is fixed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.draws import Draws
from moeverify.ops._layouts.problem import Breach, LayoutProblem, first_of
from moeverify.ops.arguments import Arguments
from moeverify.ops.exact import Differences
from moeverify.ops.hypothesis import Hypothesis, Scene, varied, with_fields, with_ids
from moeverify.ops.sort import SortCase
from moeverify.oracle.output import Array
from moeverify.outcome import Cause
from moeverify.routing.routes import Routes, draw_routes, with_stale_ids
from moeverify_references import sort_routes
from moeverify_references.routing import SLOT_SHIFT

_IDS, _WEIGHTS = "sorted_ids", "sorted_weights"


class SortProblem(LayoutProblem[SortCase]):
    @classmethod
    def draw(cls, case: SortCase, draws: Draws, fp8: torch.dtype) -> Self:
        routes = draw_routes(case, draws)
        return cls.of_routes(case, routes, **({"expert_mask": _draw_mask(routes, draws)} if case.expert_mask else {}))

    @classmethod
    def of_arguments(cls, arguments: Arguments) -> Self:
        case = cls.given_case(arguments, SortCase)
        arguments.tensor("topk_weights", (case.T, case.top_k), torch.float32)
        mask = {"expert_mask": arguments.tensor("expert_mask", (case.E,), torch.int32)} if case.expert_mask else {}
        return cls.of_routes(case, arguments.routes(case), **mask)

    @property
    def sentinel(self) -> int:
        return self.case.top_k << SLOT_SHIFT | self.case.T

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "expert_mask": self.operands.get("expert_mask")}

    def arrays(self) -> Sequence[Array]:
        length = self.case.routes + self.case.E * self.case.block_size_m - self.case.top_k
        ids, experts = self.index_arrays(_IDS, "sorted_expert_ids", length)
        weights = Array(_WEIGHTS, (length,), (torch.float32,), may_be_longer=True)
        return ids, weights, experts, Array("num_valid_ids", (2,), (torch.int32,))

    def reference(self) -> Sequence[Tensor]:
        ids, gates, mask = self.routes.topk_ids, self.routes.topk_weights, self.operands.get("expert_mask")
        *arrays, counts = sort_routes(ids, gates, self.case.E, self.case.block_size_m, mask)
        counts[1] = self.case.local_tokens
        return *arrays, counts

    def compared(self, returned: Sequence[Tensor]) -> Differences:
        """Padding may name either count of tokens, as aiter's kernel does one and its reference the other."""
        ids, *others = returned
        local_sentinel = self.case.top_k << SLOT_SHIFT | self.case.local_tokens
        return super().compared([ids.masked_fill(ids == local_sentinel, self.sentinel), *others])

    def faults(self, scene: Scene[Any]) -> Iterator[Hypothesis]:
        if self.case.local_tokens < self.case.T:
            stale = with_fields(with_ids(self, with_stale_ids(self.case, self.routes)), num_local_tokens=False)
            yield Hypothesis(Cause.OPTION_IGNORED, "num_local_tokens is ignored", stale)
        words = "each expert has its routes, but not in the order of their tokens"
        yield Hypothesis(
            Cause.WRONG_ORDER, words, varied(self, accepts=lambda _, found: self.accepts(self._in_order(found)))
        )
        for bits in (bits for bits in (15, 16) if 1 << bits < self.case.T):
            cut = varied(self, reference=lambda _, bits=bits: self._with_tokens_cut(bits))
            yield Hypothesis(Cause.WRONG_ROWS, f"a packed id keeps only {bits} bits of its token", cut)
        yield self.pads_full_blocks()
        if (mask := self.operands.get("expert_mask")) is not None:
            unmasked, ids = replace(self, operands={}), self.routes.topk_ids
            yield Hypothesis(Cause.OPTION_IGNORED, "expert_mask is ignored", unmasked)
            kept = with_ids(unmasked, ids.masked_fill(mask[ids.clamp(0, self.case.E - 1)] == 0, -1))
            yield Hypothesis(Cause.WRONG_EXPERT, "sorted_expert_ids holds global ids, not local ones", kept)

    def _in_order(self, returned: Sequence[Tensor]) -> Sequence[Tensor]:
        """With each expert's rows sorted by token."""
        ids, weights, experts, counts = (array.clone() for array in returned)
        total = int(self.reference()[-1][0])
        owners = experts.repeat_interleave(self.case.block_size_m)[:total].long()
        order = (owners << SLOT_SHIFT | ids[:total] % (1 << SLOT_SHIFT)).argsort(stable=True)
        ids[:total], weights[:total] = ids[order], weights[order]
        return ids, weights, experts, counts

    def _with_tokens_cut(self, bits: int) -> Sequence[Tensor]:
        ids, *others = self.reference()
        return torch.where(ids == self.sentinel, ids, ids & ~((1 << SLOT_SHIFT) - (1 << bits))), *others

    def route_of(self, entry: int) -> tuple[int, int] | None:
        slot, token = divmod(entry, 1 << SLOT_SHIFT)
        return (token, slot) if token < self.case.T and 0 <= slot < self.case.top_k else None

    def breaches(self, returned: Sequence[Tensor], reference: Sequence[Tensor], total: int) -> Iterator[Breach]:
        ids, weights, wanted, wanted_weights = (array[:total] for array in (*returned[:2], *reference[:2]))
        real = wanted != self.sentinel
        for count, row in first_of(real & (ids != wanted)):
            holds = f"holds {self.route(int(ids[row]))}; it should hold {self.route(int(wanted[row]))}"
            yield count, f"{count} rows of {_IDS} hold the wrong route\n{self.row(_IDS, row, wanted)} {holds}"
        yield from self.wrong_padding(ids, wanted)
        differs = (weights != wanted_weights) & ~(weights.isnan() & wanted_weights.isnan())
        for rows, rule in (
            (real, "rows of {} do not hold their route's gate"),
            (~real, "padding rows of {} are not 0"),
        ):
            for count, row in first_of(rows & differs):
                held = f"is {float(weights[row]):.9g}, not {float(wanted_weights[row]):.9g}"
                detail = f"{self.row(_WEIGHTS, row, wanted)} {held}, for {self.route(int(wanted[row]))}"
                yield count, f"{count} {rule.format(_WEIGHTS)}\n{detail}"
        if (tokens := int(returned[-1][1])) != self.case.local_tokens:
            yield 1, f"num_valid_ids[1] is {tokens}, but there are {self.case.local_tokens} tokens"


def _draw_mask(routes: Routes, draws: Draws) -> Tensor:
    """The first busy expert is masked and the last is not, so that routes vanish and a local id differs."""
    mask = (~draws.one_in("masked expert", 3, routes.num_experts)).int()
    busy = routes.topk_ids[routes.live].unique()
    mask[busy[-1:]] = 1
    mask[busy[:1]] = 0
    return mask


PROBLEM = SortProblem
