"""A way through a kernel's source, which a case takes or does not."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import ClassVar


@dataclass(frozen=True)
class Branch:
    CALLED: ClassVar[str] = "it is called"

    # As a Source names it.
    file: str
    # The first line that it runs. For an `if` with no `else` whose condition is false, that `if`'s line, negated.
    point: int
    last_line: int
    function: str
    # When it is taken, as in "`T > 16` is true".
    when: str

    @property
    def place(self) -> str:
        first = abs(self.point)
        return f"{PurePath(self.file).name}:{first}" + (f"-{self.last_line}" if self.last_line > first else "")

    def __str__(self) -> str:
        return f"{self.place} in {self.function}, when {self.when}"

    def holds(self, other: "Branch") -> bool:
        is_around = 0 < self.point <= abs(other.point) and other.last_line <= self.last_line
        return is_around and self.file == other.file and self != other
