"""Rows sorted by expert, with no padding. test_additions.py puts this file in moeverify/routing."""

import torch

from moeverify.outcome import Cause
from moeverify.routing.sorted_rows import PADDING, Misrouting, SortedRows


class GroupedRows(SortedRows):
    @classmethod
    def build(cls, case, routes, parameters):
        rows = cls.read({}, case, routes)
        gates = routes.topk_weights.flatten()[rows.routes].masked_fill(rows.routes == PADDING, torch.nan)
        return {"group_sizes": rows.experts[: rows.total].bincount(minlength=case.E).int(), "row_weights": gates}

    @classmethod
    def read(cls, arguments, case, routes):
        experts, order = torch.where(routes.live, routes.topk_ids, case.E).flatten().long().sort(stable=True)
        past = experts == case.E
        return cls(order.masked_fill(past, PADDING), experts.masked_fill(past, -1), int((~past).sum()), block=1)

    def misroutings(self, case):
        routes, experts = self.routes[: self.total], self.experts[: self.total]
        late = torch.cat((experts[:1], experts[:-1]))
        yield Misrouting(Cause.WRONG_EXPERT, "each group is taken to end one row late", routes, late)
