"""What the cases of the two stages share. Their own formats are MXFP8 and MXFP4, which aiter calls A8W4."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from moeverify.cases.case import stable_hash
from moeverify.cases.domains import Boolean, Domain, Integer
from moeverify.errors import UsageError
from moeverify.formats import MX_BLOCK, format_named
from moeverify.ops._forward import ForwardCase
from moeverify.product import A8W4
from moeverify_kernels.opus_plans import OpusPlan

DEPTH_LEVELS = (32, 160, 256, 416)
DEPTH_EDGES = (32, 64, 96, 128, 160, 192, 224, 256, 288, 384, 480, 512, 544, 640, 768, 1056)


@dataclass(frozen=True, kw_only=True)
class PlanName(Domain):
    """The name of an Opus kernel, or None. `find` raises ValueError for a name that is not of this op."""

    find: Callable[[str], OpusPlan]
    option: bool = True

    def parse(self, name: str, text: str) -> str | None:
        return None if text.lower() == "none" else self.plan_of(text.lower()).name

    def check(self, name: str, value: str | None) -> None:
        if value is not None:
            self.plan_of(value)

    def format(self, value: str | None) -> str:
        return value or "none"

    def plan_of(self, text: str) -> OpusPlan:
        try:
            return self.find(text)
        except ValueError as error:
            raise UsageError(str(error)) from None


def rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True, kw_only=True)
class StageCase(ForwardCase):
    operands = ("a", "a_scale", "w", "w_scale")

    D: int
    I: int
    plan: str | None
    expert_mask: bool = Boolean(option=True).field(False)
    inter_dim_pad: int = Integer(most=1 << 20, step=MX_BLOCK, levels=(0, 32), edges=(96,), option=True).field(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inter_dim_pad >= self.I:
            raise UsageError(f"inter_dim_pad={self.inter_dim_pad} leaves nothing of I={self.I}")
        if self.plan and (objections := list(self.objections())):
            raise UsageError(f"for {self.plan}, {'; '.join(objections)}")

    def objections(self) -> Iterator[str]:
        """Why its plan cannot run this case."""
        if self.expert_mask:
            yield "it takes no expert_mask"
        if self.formats != A8W4:
            yield "it takes only MXFP8 with MXFP4"

    def under_plans(self) -> Iterable[Self]:
        """The nearest case to this one under each plan that it suits."""
        raise NotImplementedError

    def fitted_to(self, parameters: Collection[str]) -> list[Self]:
        """A kernel that can be told its sort block only by a plan gets one for every case."""
        if self.plan or "plan" not in parameters or "block_size_m" in parameters:
            return [self]
        planned = list(self.under_plans())
        return [planned[stable_hash(self.id) % len(planned)]] if planned else []

    def is_meaningful(self) -> bool:
        a_format = format_named(self.a_format)
        is_possible = {
            "scale_extremes": self.data == "normal" and self.T > 1 and self.formats == A8W4,
            "nan_under_zero_gate": a_format.is_fp8 or not a_format.is_quantized,
        }
        return super().is_meaningful() and is_possible.get(self.extra, True)
