"""The one product behind both gradients, both stages and the layer, and the sums that follow it.

`experts` multiplies two operands expert by expert, in whatever formats they are. Their slots tell it which axis is
summed. `token_sums` adds up each token's routes, and `narrowing` has the ways that a kernel may lose bits in either.
This module has what the cases of such ops share, and does not import torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from moeverify.cases.case import Case
from moeverify.cases.domains import Choice
from moeverify.cases.grids import meaningful
from moeverify.errors import UsageError
from moeverify.formats import FORMATS, SELECTABLE

OWN_FORMAT = "own"


@dataclass(frozen=True, kw_only=True)
class ProductCase(Case):
    # The format of the second operand, if not the op's own. While no format is selectable, no id can hold the field.
    w_format: str = Choice(choices=(OWN_FORMAT, *SELECTABLE)).field(OWN_FORMAT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.w_format != OWN_FORMAT and FORMATS[self.w_format].block[0] > 1 and "token" in self.slots[1].axes:
            raise UsageError(f"the rows of {self.slots[1].name} are routed one by one, so they cannot share scales")

    @property
    def own_formats(self) -> tuple[str, str]:
        """Those in which the op draws its operands."""
        raise NotImplementedError

    @property
    def formats(self) -> tuple[str, str]:
        first, second = self.own_formats
        return first, second if self.w_format == OWN_FORMAT else self.w_format


def in_every_format(case: Case) -> list[Case]:
    others = (meaningful(case, w_format=name) for name in SELECTABLE if isinstance(case, ProductCase))
    return [case, *filter(None, others)]


def takes_formats(pairs: Sequence[Sequence[str]], case: Case) -> bool:
    """Whether a kernel that declares these pairs can be given the case. With none, it takes the op's own formats."""
    return not isinstance(case, ProductCase) or case.formats in map(tuple, pairs or [case.own_formats])
