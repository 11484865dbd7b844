"""What the cases of the two A8W4 stages share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from moeverify.cases.case import Case, Cost, data_families, strided_operands, tiles
from moeverify.cases.domains import Flag, Integer
from moeverify.cases.hashing import stable_hash
from moeverify.errors import UsageError

MX_BLOCK = 32
DEPTH_LEVELS = (32, 160, 256, 416)
DEPTH_EDGES = (32, 64, 96, 128, 160, 192, 224, 256, 288, 384, 480, 512, 544, 640, 768, 1056)


@dataclass(frozen=True, kw_only=True)
class StageCase(Case):
    operands = ("a", "a_scale", "w", "w_scale")

    D: int
    I: int
    bias: bool = Flag(option=True).field(False)
    doweight: bool
    plan: str | None
    expert_mask: bool = Flag(option=True).field(False)
    inter_dim_pad: int = Integer(most=1 << 20, step=MX_BLOCK, levels=(0, 32), edges=(96,), option=True).field(0)
    data: str = data_families("fine").field("normal")
    strided: str = strided_operands(*operands, "bias").field("all")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inter_dim_pad >= self.I:
            raise UsageError(f"inter_dim_pad={self.inter_dim_pad} leaves nothing of I={self.I}")
        if self.plan and (objections := [*self.objections(), *["it takes no expert_mask"] * self.expert_mask]):
            raise UsageError(f"for {self.plan}, {'; '.join(objections)}")

    def objections(self) -> list[str]:
        """Why its plan cannot run this case."""
        raise NotImplementedError

    def under_plans(self) -> Iterable[Self]:
        """The nearest case to this one under each plan that it suits."""
        raise NotImplementedError

    def forms_for(self, parameters: Collection[str]) -> list[Self]:
        """A kernel that can be told its sort block only by a plan gets one for every case."""
        if self.plan or "plan" not in parameters or "block_size_m" in parameters:
            return [self]
        planned = list(self.under_plans())
        return [planned[stable_hash(self.id) % len(planned)]] if planned else []

    def is_meaningful(self) -> bool:
        gates_are_needed = self.extra == "nan_under_zero_gate" or self.strided == "topk_weights"
        return (
            super().is_meaningful()
            and (self.bias or self.strided != "bias")
            and (self.doweight or not gates_are_needed)
            and (self.extra != "scale_extremes" or (self.data == "normal" and self.T > 1))
        )

    def product_cost(self, rows: int, outputs: int, depth: int, output_elements: int) -> Cost:
        return Cost(
            flops=2 * self.routes * outputs * depth,
            operand_bytes=(rows * 33 + self.E * outputs * 17) * depth // MX_BLOCK,
            output_bytes=2 * output_elements,
            scratch_bytes=4 * self.routes * outputs,
            steps=(self.sorted_blocks * tiles(depth) + self.E // 4) * tiles(outputs),
        )
