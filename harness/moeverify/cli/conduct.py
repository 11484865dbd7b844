"""What `run` and `bench` do once they have a plan."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

import typer

from moeverify.cli.progress import progress
from moeverify.reports.terminal import closing_lines
from moeverify.reports.text import printable
from moeverify.results.result import Result
from moeverify.runs.planning import Plan
from moeverify.runs.recording import Recorder
from moeverify.runs.scheduling import Stop, carry_out


def conduct(plan: Plan, recorder: Recorder, workers: int | None, exit_first: bool = False) -> NoReturn:
    remaining = replace(plan, items=recorder.run.missing)
    with finishing(recorder), progress(len(remaining.items), "cases") as advance:

        def record(item: str, results: list[Result]) -> None:
            for result in results:
                recorder.add(result)
                advance(1, result.status.is_failure)
                if exit_first and result.status.is_failure:
                    raise Stop

        carry_out(remaining, "test_kernels", workers, record)
    raise typer.Exit(recorder.run.exit_status)


@contextmanager
def finishing(recorder: Recorder) -> Iterator[None]:
    """However the run ends, what it found is printed and stored."""
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        print("\n".join(closing_lines(recorder.run)).strip())
        print(f"Report: {printable(recorder.finish())}")
