"""A table of text, which each form of the report draws in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    explanation: str = ""
    # So many of the last columns are long. The page shows them when a row is opened, and Markdown leaves them out.
    details: int = 0

    @property
    def shown(self) -> int:
        return len(self.columns) - self.details
