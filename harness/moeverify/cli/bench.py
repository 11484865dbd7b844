"""moeverify bench"""

from contextlib import closing
from typing import Annotated

import typer

from moeverify.cli import options

Kernels = Annotated[
    list[str] | None,
    typer.Option("--kernel", metavar="SPEC", help="A kernel, named as for `run`. Repeat it to time several together."),
]
Routings = Annotated[
    list[str] | None,
    typer.Option(
        "--routing", metavar="ROUTING", help="May be repeated. By default uniform and skewed, or a case's own."
    ),
]
Seconds = Annotated[
    float, typer.Option("--seconds", metavar="SECONDS", help="The budget for sampling one kernel on one case.")
]


def bench(
    op: options.Ops = None,
    kernel: Kernels = None,
    case: options.Cases = None,
    shapes: options.Shapes = None,
    routing: Routings = None,
    seconds: Seconds = 1,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    out: options.Out = None,
    calibration: options.Calibration = None,
) -> None:
    """Verify kernels on model shapes, and time those that pass beside each other and PyTorch. Needs a GPU.

    The exit status is the same as for `run`.
    """
    from moeverify.bench.benchmark import Benchmark
    from moeverify.bench.timer import Pace, timed_gpu
    from moeverify.child.target import Conditions
    from moeverify.cli.running import run_benchmark
    from moeverify.runner.planning import Planner
    from moeverify.runner.selection import Selection

    pace, selection = Pace(seconds), Selection(op or (), () if case or shapes else ["bench"], case or (), shapes or ())
    selection.check()
    with closing(Planner(Conditions(arch, timeout, calibration=calibration))) as planner:
        benchmark = Benchmark.of(planner, kernel or (), selection.implied_ops(), pace)
        plan = benchmark.plan(planner, selection, routing or ())
    timed_gpu(plan.machine, "bench")
    run_benchmark(plan, benchmark, selection, out)
