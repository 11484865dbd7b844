"""moeverify compile"""

from typing import Annotated

import typer

from moeverify.cli import options

Archs = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="ARCH...", help="One or more. By default gfx942, gfx950, gfx1250 and sm_90."),
]
# An option takes one value, so the rest of `--arch gfx942 gfx950` arrives as arguments.
MoreArchs = Annotated[list[str] | None, typer.Argument(metavar="ARCH", hidden=True)]
Suites = Annotated[list[str] | None, typer.Option("--suite", metavar="SUITE", help="Compile a whole suite of `run`.")]
Timeout = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", help="The time limit for each build. The default is 120."),
]


def compile_kernels(
    more_archs: MoreArchs = None,
    arch: Archs = None,
    op: options.Ops = None,
    kernel: options.Kernel = None,
    case: options.Cases = None,
    suite: Suites = None,
    shapes: options.Shapes = None,
    timeout: Timeout = None,
    workers: options.Workers = "auto",
    out: options.Out = None,
) -> None:
    """Build kernels' launches for any architecture, with no GPU, and list what they use. Nothing is run.

    Exit status: 0 if they build, 1 if one does not or exceeds LDS, 2 if the verdict is incomplete.
    """
    from moeverify.cli.running import run_builds
    from moeverify.compile.planning import plan_builds
    from moeverify.runner.recording import Recorder
    from moeverify.runner.selection import Selection

    count, selection = options.worker_number(workers), Selection(op or (), suite or (), case or (), shapes or ())
    plan, run = plan_builds(kernel, [*(arch or ()), *(more_archs or ())], selection, timeout)
    run_builds(plan, Recorder(run, out), count)
