"""moeverify tune"""

import json
import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from moeverify.cli import options
from moeverify.errors import UsageError
from moeverify.reports.text import csv_text, printable
from moeverify_kernels.tuned import TABLE_VARIABLE

if TYPE_CHECKING:
    from moeverify.tune.tuner import Tuner

Suites = Annotated[
    list[str] | None,
    typer.Option("--suite", metavar="SUITE", help="Whose shapes to tune: models (the default) or bench."),
]
Configs = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="JSON", help="Try this in place of the kernel's. May be repeated."),
]
NoPlans = Annotated[bool, typer.Option("--no-plans", help="Search only configs, and not stage 2's plans as well.")]
Table = Annotated[
    Path | None, typer.Option("--table", metavar="FILE", help="The table to update. By default tuned.csv in --out.")
]
Seconds = Annotated[
    float, typer.Option("--seconds", metavar="SECONDS", help="The budget for sampling one finalist on one shape.")
]


def tune(
    op: options.Ops = None,
    kernel: options.Kernel = None,
    suite: Suites = None,
    case: options.Cases = None,
    shapes: options.Shapes = None,
    config: Configs = None,
    no_plans: NoPlans = False,
    table: Table = None,
    seconds: Seconds = 0.5,
    timeout: options.Timeout = None,
    workers: options.Workers = "auto",
    out: options.Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Complete the tuning in --out.")] = False,
    calibration: options.Calibration = None,
) -> None:
    """Find each shape's fastest config among those that pass, and write a tuned table. Needs a GPU.

    Exit status: 0 if every shape has a winner, 1 if all of a shape's candidates failed, 2 if incomplete.
    """
    from moeverify.bench.benchmark import selected_cases
    from moeverify.bench.timer import Pace, timed_gpu
    from moeverify.child.target import Conditions
    from moeverify.runner.planning import Planner, RunPlan
    from moeverify.runner.selection import Selection
    from moeverify.tune.entrants import Search
    from moeverify.tune.tuner import Tuner

    count, pace, configs = options.worker_number(workers), Pace(seconds), list(map(_config_text, config or ()))
    selection = Selection(op or (), suite or (() if case or shapes else ["models"]), case or (), shapes or ())
    selection.check()
    with closing(Planner(Conditions(timeout=timeout, calibration=calibration))) as planner:
        kernels = planner.kernels(kernel, selection.implied_ops())
    search = Search(selected_cases(selection, {op: [found] for op, found in kernels.items()}), configs, not no_plans)
    plan = RunPlan(planner.machine, planner.conditions, kernels, [])
    tuner = Tuner(plan, timed_gpu(plan.machine, "tune"), search, pace, out, table, resume)
    _search(tuner, count, selection.remarks)


def _search(tuner: "Tuner", workers: int | None, remarks: Sequence[str]) -> NoReturn:
    """However it ends, what it found is stored and printed."""
    from moeverify.cli.progress import progress
    from moeverify.tune import summary

    folder, table = tuner.journal.folder, tuner.table.path
    with closing(tuner):
        try:
            with progress(None, "steps") as advance:
                tuner.search(workers, advance)
        finally:
            standings, lines = tuner.standings(), [*remarks, f"Every candidate: {folder.path / 'candidates.csv'}"]
            if table.exists():
                lines.append(f"To use the table: export {TABLE_VARIABLE}={shlex.quote(str(table.absolute()))}")
            print("\n".join([*map(printable, lines), "", *summary.closing_lines(standings, tuner.written)]))
            folder.write("candidates.csv", csv_text(summary.candidate_rows(standings)))
    raise typer.Exit(summary.exit_status(standings))


def _config_text(given: str) -> str:
    try:
        return json.dumps(json.loads(given), sort_keys=True, allow_nan=False)
    except ValueError as error:
        raise UsageError(f"""--config must be JSON, such as '{{"block_n": 64}}', not {given!r}: {error}""") from None
