"""moeverify run"""

from contextlib import closing
from functools import partial
from typing import Annotated

from typer import Option

from moeverify.cli import options
from moeverify.errors import UsageError

Hosts = Annotated[
    list[str] | None,
    Option("--tx", metavar="N*ssh=HOST", help="Workers on another host, as pytest-xdist takes them. May be repeated."),
]


def run(
    op: options.Ops = None,
    kernel: options.Kernels = None,
    suite: options.Suites = None,
    case: options.Cases = None,
    shapes: options.Shapes = None,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    shard: options.Shard = None,
    workers: options.Workers = "auto",
    tx: Hosts = None,
    exit_first: Annotated[bool, Option("-x", "--exitfirst", help="Stop at the first failure.")] = False,
    out: options.Out = None,
    resume: Annotated[bool, Option("--resume", help="Complete the run in --out.")] = False,
    calibration: options.Calibration = None,
    emulated: options.Emulated = False,
    regressions: options.Regressions = None,
    simulate: options.Simulate = False,
) -> None:
    """Check kernels on a suite, on cases or on a table of shapes.

    Exit status: 0 if they passed, 1 if one failed, 2 if the verdict is incomplete.
    """
    from moeverify.child.target import Conditions
    from moeverify.cli.running import run_checks
    from moeverify.runner.hosts import hashes_on_hosts, plan_on_hosts
    from moeverify.runner.planning import Planner
    from moeverify.runner.recording import Recorder
    from moeverify.runner.selection import Selection

    count = options.worker_number(workers)
    selection = Selection(op or (), suite or (), case or (), shapes or (), shard).with_saved(regressions)
    if tx and count is not None:
        raise UsageError(f"-n does not go with --tx; give each host its number of workers, as in {count}*ssh=HOST")
    conditions = Conditions(arch, timeout, emulated, calibration, simulate=simulate)
    if tx:
        plan = plan_on_hosts(tx, kernel or (), selection, conditions)
        run_checks(plan, Recorder(plan, out, resume, partial(hashes_on_hosts, tx)), count, exit_first, tx)
    selection.check()
    with closing(Planner(conditions)) as planner:
        plan = planner.plan(kernel or (), selection)
        run_checks(plan, Recorder(plan, out, resume), count, exit_first, planner=planner)
