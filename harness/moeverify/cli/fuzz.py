"""moeverify fuzz"""

import math
import secrets
import time
from dataclasses import replace
from itertools import count
from typing import Annotated

import typer

from moeverify.cli import options
from moeverify.errors import UsageError

# pytest collects its tests beforehand, so the open-ended work is handed to it in rounds.
_BATCHES_PER_ROUND = 2000


def fuzz(
    minutes: Annotated[float, typer.Option("--minutes", metavar="M", help="How long to explore.")] = 1,
    op: options.Ops = None,
    kernel: options.Kernel = None,
    seed: Annotated[int | None, typer.Option("--seed", help="By default a fresh one, which is recorded.")] = None,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    workers: options.Workers = "auto",
    out: options.Out = None,
    calibration: options.Calibration = None,
    simulate: options.Simulate = False,
    # For a night, whose ledger may excuse one case of a failure and not another.
    keep_repeats: Annotated[bool, typer.Option("--keep-repeats", hidden=True)] = False,
) -> None:
    """Check freshly drawn cases, and keep the simplest for each distinct failure.

    The exit status is the same as for `run`.
    """
    from moeverify.child.target import Conditions
    from moeverify.cli.progress import progress
    from moeverify.cli.running import finishing, run_checks
    from moeverify.records.result import Result
    from moeverify.runner.fuzzing import DistinctFailures, test_batch
    from moeverify.runner.planning import make_plan
    from moeverify.runner.recording import Recorder
    from moeverify.runner.scheduling import Stop, carry_out
    from moeverify.runner.selection import Selection

    if not 0 < minutes < math.inf:
        raise UsageError(f"--minutes must be a positive number, not {minutes:g}")
    worker_count, first_seed = options.worker_number(workers), secrets.randbits(32) if seed is None else seed
    conditions = Conditions(arch, timeout, calibration=calibration, simulate=simulate)
    plan = make_plan([] if kernel is None else [kernel], Selection(op or ()), conditions)
    if all(one.load_failure for one in plan.kernels.values()):
        run_checks(plan, Recorder(plan, out), 1)
    plan = replace(plan, items=[], assignments=[], remarks=[*plan.remarks, f"Fuzzed from --seed {first_seed}."])
    recorder, ops = Recorder(plan, out), list(plan.kernels)
    kept, deadline = DistinctFailures(recorder, keep_repeats), time.time() + 60 * minutes
    with finishing(recorder), progress(None, "cases") as advance:

        def record(batch: str, results: list[Result]) -> None:
            for result in filter(kept.add, results):
                advance(1, result.status.is_failure)
            if time.time() > deadline:
                raise Stop

        try:
            for first in count(first_seed, _BATCHES_PER_ROUND):
                seeds = range(first, first + _BATCHES_PER_ROUND)
                batches = [f"{ops[number % len(ops)]} {number} {deadline:.0f}" for number in seeds]
                if not carry_out(replace(plan, items=batches), test_batch, worker_count, record):
                    break
        finally:
            if time.time() < deadline:
                recorder.run.shortfalls.append("it was stopped early")
            recorder.run.remarks += kept.remarks()
    raise typer.Exit(recorder.run.exit_status)
