"""What the problems share whose operand `route_out` has a row for each route: `reduce` and `gate_grad`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Self

from moeverify.memory import as_bits
from moeverify.ops.arguments import Arguments
from moeverify.ops.problem import CaseType, Problem
from moeverify.routing import forms_named
from moeverify.routing.routes import Routes


class RouteRowsProblem(Problem[CaseType]):
    @classmethod
    def of_sizes(cls, arguments: Arguments, case_type: type[CaseType], **fields: int | str) -> Self:
        """Without ids, every route is live."""
        has_ids = arguments.get("topk_ids") is not None
        experts = arguments.count("num_experts") if has_ids or arguments.get("num_experts") else fields["top_k"]
        case, buffer = arguments.case(case_type, E=experts, **fields), arguments.get("route_out")
        ids = {} if has_ids else {"topk_ids": Routes.all_live(case, buffer.device).topk_ids}
        routes = Arguments({**arguments.values, **ids}).routes(case)
        return cls(case, routes, arguments.operands(case), routes.topk_weights.new_zeros(1).double())

    def presented_to(self, parameters: Collection[str]) -> Self:
        """A kernel that is not told the routing reads every row, so those of dropped routes hold zeros."""
        if "topk_ids" in parameters or forms_named(parameters) or self.routes.live.all():
            return self
        buffer, ids = self.operands["route_out"], Routes.all_live(self.case, self.device).topk_ids
        zeroed = as_bits(buffer).masked_fill(~self.routes.live.reshape(*buffer.shape[:-1], 1), 0).view(buffer.dtype)
        return replace(self.with_tensors({"route_out": zeroed}), routes=replace(self.routes, topk_ids=ids))
