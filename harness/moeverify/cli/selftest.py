"""moeverify selftest"""

from contextlib import closing
from typing import Annotated

import typer

from moeverify.cli import options


def selftest(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME",
            help="Only these kernels. `faulty` means all the wrong ones, and `sound` all the correct ones.",
        ),
    ] = None,
    suite: Annotated[
        str, typer.Option("--suite", metavar="SUITE", help="The suite for the correct kernels.")
    ] = "standard",
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    workers: options.Workers = "auto",
    calibration: options.Calibration = None,
    simulate: options.Simulate = False,
) -> None:
    """Check the harness itself, on kernels that are known to be faulty or correct.

    The exit status is 1 if it missed a fault, gave a wrong cause or failed a correct kernel, and 2 if it could not
    finish.
    """
    from moeverify.child.target import Conditions
    from moeverify.cli.progress import progress
    from moeverify.records.result import Result
    from moeverify.runner.planning import Planner, RunPlan
    from moeverify.runner.scheduling import carry_out
    from moeverify_suites.scorecard import Scorecard
    from moeverify_suites.selftest import test_specimen

    scorecard = Scorecard(names or [], suite)
    count = options.worker_number(workers)
    with closing(Planner(Conditions(arch, timeout, calibration=calibration, simulate=simulate))) as planner:
        plan = RunPlan(planner.machine, planner.conditions, {}, scorecard.items(bool(planner.machine.gpus), simulate))
    with progress(len(plan.items), "parts") as advance:

        def record(item: str, results: list[Result]) -> None:
            advance(1, not scorecard.add(item, results))

        carry_out(plan, test_specimen, count, record)
    print("\n".join([*scorecard.lines(), *planner.target.remarks]))
    raise typer.Exit(scorecard.exit_status)
