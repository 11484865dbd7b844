"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(total: int | None, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to tell of so many more that are done, and so many more that failed."""
    began = last_line = time.monotonic()
    done = failed = 0
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    # pytest redirects the descriptor while a test runs, so this keeps a copy.
    with os.fdopen(os.dup(sys.stderr.fileno()), "w", buffering=1) as stream:
        console = Console(file=stream)
        bar = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not stream.isatty(),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task(unit, total=total)

        def advance(more_done: int, more_failed: int) -> None:
            nonlocal done, failed, last_line
            done, failed = done + more_done, failed + more_failed
            bar.update(task, completed=done, description=f"{unit}, {failed} failed")
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                print(
                    f"{done}{f'/{total}' if total else ''} {unit}, {failed} failed, {last_line - began:.0f} s",
                    file=stream,
                )

        with nullcontext() if bar.disable else bar:
            yield advance
