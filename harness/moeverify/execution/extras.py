"""What a child is asked for, besides the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from moeverify.causes import Cause


@dataclass(frozen=True)
class Extras:
    ask_peers: bool = False
    # The causes to test a wrong output against. With None it is not explained at all.
    causes: Sequence[str] | None = tuple(Cause)
    # A bundle whose captured tensors stand in for the case's own.
    capture: str | None = None
    # The deadline for each call, if not the run's.
    seconds: float | None = None
    # As JSON: the one config to try, in place of those that the kernel declares.
    config: str | None = None


EXPLAINED = Extras()
VERDICT_ONLY = Extras(causes=None)
