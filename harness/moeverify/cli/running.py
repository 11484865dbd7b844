"""What `run`, `bench` and `compile` do once they have a plan."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import typer

from moeverify.architectures import architecture
from moeverify.bench.benchmark import Benchmark, test_case
from moeverify.cli.progress import progress
from moeverify.compile.planning import carry_out_builds
from moeverify.errors import UsageError
from moeverify.outcome import Finding
from moeverify.records.result import Result
from moeverify.reports.terminal import closing_lines
from moeverify.reports.text import printable
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner, RunPlan, asked_for
from moeverify.runner.recording import Recorder, remaining_of
from moeverify.runner.scheduling import Stop, carry_out, workers_for
from moeverify.runner.selection import Selection
from moeverify.runner.workers import test_kernel


def run_checks(
    plan: RunPlan,
    recorder: Recorder,
    workers: int | None,
    exit_first: bool = False,
    tx: Sequence[str] = (),
    planner: Planner | None = None,
) -> NoReturn:
    remaining = remaining_of(plan, recorder.run)
    with finishing(recorder), ExitStack() as held, progress(len(remaining.items), "cases") as advance:
        checker = None
        if planner and workers_for(remaining, workers) == 1:
            checker = held.enter_context(closing(planner.checker()))
        elif planner:
            planner.close()

        def record(item: str, results: list[Result]) -> None:
            for result in results:
                recorder.add(result)
                advance(1, result.status.is_failure)
                if exit_first and result.status.is_failure:
                    raise Stop

        carry_out(remaining, test_kernel, workers, record, checker=checker, tx=tx)
    raise typer.Exit(recorder.run.exit_status)


def run_benchmark(plan: RunPlan, benchmark: Benchmark, selection: Selection, out: Path | None) -> NoReturn:
    recorder = Recorder(plan, out)
    run = recorder.run
    run.rivals = {op: list(named.values())[1:] for op, named in benchmark.kernels.items()}
    run.named, run.tables = asked_for(selection, plan.items)
    with (
        finishing(recorder),
        closing(Checker(plan.machine, plan.conditions)) as checker,
        progress(len(plan.items), "cases") as advance,
    ):
        try:
            benchmark = benchmark.with_ceilings(checker)
            run.ceilings = benchmark.pace.ceilings
            run.remarks.append(f"This device's ceilings: {run.ceilings}.")
        except Finding as finding:
            run.remarks.append(f"This device's ceilings could not be measured: {finding.message}")
        products = {architecture(gpu.arch).product(gpu.name, gpu.compute_units) for gpu in plan.machine.gpus}
        run.remarks += [f"Its maker's peaks: {product}." for product in products if product]
        recorder.folder.save_header(run)

        def record(item: str, results: list[Result]) -> None:
            for result in results:
                recorder.add(result)
            advance(1, any(result.status.is_failure for result in results))

        # A second worker at a GPU would only wait for it, and take the host's cores from the one that is timing.
        carry_out(plan, test_case, len(plan.machine.gpus), record, benchmark.to_json(), checker)
    raise typer.Exit(run.exit_status)


def run_builds(plan: RunPlan, recorder: Recorder, workers: int | None) -> NoReturn:
    with finishing(recorder), progress(len(plan.items), "cases") as advance:

        def record(result: Result) -> None:
            recorder.add(result)
            advance(1, result.status.is_failure)

        carry_out_builds(plan, workers, record)
    raise typer.Exit(recorder.run.exit_status)


@contextmanager
def finishing(recorder: Recorder) -> Iterator[None]:
    """However the run ends, what it found is printed and stored."""
    try:
        try:
            with suppress(KeyboardInterrupt):
                yield
        finally:
            _conclude(recorder)
    except UsageError as error:
        if not recorder.run.failures:
            raise
        print(f"moeverify: {printable(error)}", file=sys.stderr)
        raise typer.Exit(recorder.run.exit_status) from None


def _conclude(recorder: Recorder) -> None:
    """The disk may be full, or the terminal gone. Neither must cost the other its copy."""
    try:
        page = recorder.finish()
    finally:
        print("\n".join(closing_lines(recorder.run)).strip())
    print(f"Report: {printable(page)}")
