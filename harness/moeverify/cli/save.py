"""moeverify save"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moeverify.cli import options

if TYPE_CHECKING:
    from moeverify.cases.case import Case


def save(
    case_id: Annotated[str, typer.Argument(metavar="ID", help="A case id.")],
    note: Annotated[str, typer.Option("--note", metavar="TEXT", help="A comment to keep beside it.")] = "",
    regressions: options.Regressions = None,
) -> None:
    """Add a case to the regression file, which every later run includes."""
    from moeverify.ops import parse_case

    remember(parse_case(case_id), note, regressions)


def remember(case: "Case", note: str, given: Path | None, needs_earlier_cases: bool = False) -> None:
    from moeverify.project.regressions import regression_path, save_regression
    from moeverify.reports.text import printable

    if needs_earlier_cases:
        print("Not saved: it fails only after other cases, and a regression file holds each case alone.")
        return
    path = regression_path(given)
    reach = "every later run includes" if path.resolve() == regression_path(None).resolve() else "--regressions names"
    is_new = save_regression(path, case, printable(note))
    print(printable(f"{'Saved in' if is_new else 'It is already in'} {path}, which {reach}."))
