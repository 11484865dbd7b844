"""The field of a case that names an Opus kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from moeverify.cases.domains import Domain
from moeverify.errors import UsageError
from moeverify_kernels.opus_plans import OpusPlan


@dataclass(frozen=True, kw_only=True)
class PlanName(Domain):
    """None stands for no plan. `find` raises ValueError for a name that is not of this op."""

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
