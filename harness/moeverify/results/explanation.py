"""Where an output is wrong, and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Element:
    """The numbers are text, since JSON has no NaN."""

    place: str
    expected: str
    actual: str
    allowed: str
    bound_share: str


@dataclass(frozen=True)
class HeatMap:
    """The output as a matrix, in at most 32 x 64 cells of one character each.

    A space is not judged, `.` is right, and `n` holds a wrong NaN or Inf. A digit d is a finite error of about
    4**d times its bound, at worst.
    """

    row_axis: str
    rows: int
    column_axis: str
    columns: int
    cells: list[str]


@dataclass(frozen=True)
class Explanation:
    # Named only if the output fits it and tells it from every other.
    cause: str | None
    # For each cause that fits, what the kernel would have to be doing.
    fits: dict[str, str]
    # Along each axis, such as expert or sorted block, where the errors are.
    places: dict[str, str]
    worst: list[Element]
    heat_map: HeatMap

    def appended_to(self, message: str) -> str:
        word = "cause:" if self.cause else "may be"
        return "\n".join([message, *(f"{word} {cause}: {description}" for cause, description in self.fits.items())])
