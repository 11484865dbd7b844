"""How a kernel is refused when it does something that only a GPU can do."""

from typing import Any

from moeverify.outcome import Finding, Status


class NeedsGpu(Finding):
    def __init__(self, what: str) -> None:
        super().__init__(Status.UNSUPPORTED, f"{what} needs a GPU")


class _AbsentAttribute(NeedsGpu, AttributeError):
    """Also an AttributeError, so that a launcher which probes with `hasattr` or `getattr` takes its fallback."""


class StandIn:
    """Part of an object that only a GPU has. A kernel that needs any other part is refused."""

    stands_for: str

    def __getattr__(self, name: str) -> Any:
        raise _AbsentAttribute(f"{self.stands_for}.{name}")
