"""What the problems of the two stages share beyond any forward product."""

from typing import Any, TypeVar

from moeverify.ops._forward.problem import ForwardProblem
from moeverify.ops._stages import StageCase
from moeverify.product import A8W4
from moeverify.routing.routes import in_global_ids

StageCaseType = TypeVar("StageCaseType", bound=StageCase)


class StageProblem(ForwardProblem[StageCaseType]):
    def arguments(self) -> dict[str, Any]:
        arguments = {**super().arguments(), "expert_mask": None}
        if self.case.expert_mask:
            ids, local_ids = in_global_ids(self.case, self.routes)
            arguments |= {"topk_ids": ids, "num_experts": len(local_ids), "expert_mask": (local_ids >= 0).int()}
        return arguments

    @property
    def has_short_sums(self) -> bool:
        """The draws of A8W4 have longer ones, so there each sum's own magnitude decides."""
        return super().has_short_sums and self.case.formats != A8W4
