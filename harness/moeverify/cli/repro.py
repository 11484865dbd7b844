"""moeverify repro"""

from contextlib import closing
from typing import Annotated

import typer

from moeverify.cli import options

# `git bisect run` skips a commit that ends with this.
NO_VERDICT = 125


def repro(
    case_id: Annotated[str, typer.Argument(metavar="ID", help="A case id, as a run prints it.")],
    kernel: options.Kernel = None,
    after: Annotated[
        list[str] | None, typer.Option("--after", metavar="ID", help="A case to run first, in the same process.")
    ] = None,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    calibration: options.Calibration = None,
) -> None:
    """Check one case, with the same bytes, poison and calls as in a run.

    Exit status: 0 if it passed, 1 if it failed, 125 if there is no verdict.
    """
    from moeverify.execution.checker import Checker
    from moeverify.execution.conditions import Conditions
    from moeverify.outcome import Status
    from moeverify.reports.terminal import detail_lines
    from moeverify.runs.planning import make_plan
    from moeverify.runs.selection import Selection

    selection = Selection(case_ids=[*(after or ()), case_id])
    plan = make_plan(kernel, selection, Conditions(arch, timeout, calibration=calibration))
    with closing(Checker(plan.machine, plan.conditions)) as checker:
        *_, result = [checker.check(plan.kernels[case.op], case) for case in selection.named_cases()]
    print("\n".join(detail_lines(result)))
    raise typer.Exit(0 if result.status is Status.PASSED else 1 if result.status.is_failure else NO_VERDICT)
