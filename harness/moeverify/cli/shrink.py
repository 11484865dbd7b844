"""moeverify shrink"""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moeverify.cli import options
from moeverify.errors import UsageError

if TYPE_CHECKING:
    from moeverify.runner.replay import Replay
    from moeverify.shrink.shrink import Shrunk


def shrink(
    subject: options.Subject,
    kernel: options.Kernel = None,
    after: options.After = None,
    budget: Annotated[
        float, typer.Option("--budget", metavar="SECONDS", help="How long to go on, once the case has failed.")
    ] = 120,
    save: Annotated[bool, typer.Option("--save", help="Add the smallest case to the regression file.")] = False,
    regressions: options.Regressions = None,
    bundle: Annotated[
        Path | None, typer.Option("--bundle", metavar="FILE", help="Also make a bundle of the smallest case.")
    ] = None,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    calibration: options.Calibration = None,
    interpret: options.Interpret = False,
    simulate: options.Simulate = False,
) -> None:
    """Reduce a failing case to the smallest that fails in the same way, and say which fields matter.

    The last line is that case's id. Ctrl-C keeps the best so far.
    Exit status: 1 if the case failed, 0 if it passed, 2 if there is no verdict.
    """
    from moeverify.child.target import Conditions
    from moeverify.cli.bundle import check_is_new, write_and_try
    from moeverify.cli.save import remember
    from moeverify.outcome import Status
    from moeverify.reports.failures import result_lines
    from moeverify.reports.text import counted, printable
    from moeverify.runner.replay import bundle_named, interpreter_remark, replaying
    from moeverify.shrink import shrink as shrinking

    if not 0 < budget < math.inf:
        raise UsageError(f"--budget must be a positive number of seconds, not {budget:g}")
    if bundle:
        check_is_new(bundle)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    conditions = Conditions(arch, timeout, calibration=calibration, interpret=interpret, simulate=simulate)
    source = bundle_named(subject)
    with replaying(source or subject, kernel, after or (), conditions) as replay:
        if replay.capture:
            print(f"Captured tensors cannot be shrunk, so this tries the generated case of their shape, {replay.case}")
        replay = replace(replay, bundle=None)
        first, runs = shrinking.first_failure(replay, budget)
        if not first.status.is_failure:
            lines = [*result_lines(first, with_command=False), interpreter_remark(first) or ""]
            ending = f"It passed {counted(runs, 'run')}" if first.status is Status.PASSED else "It has no verdict"
            print(printable("\n".join([*filter(None, lines), f"{ending}, so there is nothing to shrink."])))
            raise typer.Exit(0 if first.status is Status.PASSED else 2)

        shrunk, began, stopped = shrinking.Shrunk(first, replay.case, replay.after, first), time.monotonic(), True
        try:
            with suppress(KeyboardInterrupt):
                _tell(f"{first.status}{f' ({first.cause})' if first.cause else ''}: {first.case}")
                shrinking.shrink(replay, shrunk, runs, budget, lambda case: _tell(f"fails alike: {case}"))
                stopped = False
            smallest = replace(replay, case=shrunk.case, after=shrunk.after)
            print(printable("\n".join(_report(smallest, shrunk, time.monotonic() - began, stopped))), flush=True)
            if save or regressions:
                remember(shrunk.case, _note(shrunk), regressions, needs_earlier_cases=bool(shrunk.after))
            with suppress(KeyboardInterrupt):
                if not stopped and not replay.checker.target.is_on_cpu:
                    print(printable(_on_a_cpu(smallest, shrunk)))
                if bundle:
                    write_and_try(bundle, smallest, shrunk.result, None)
        finally:
            print(shrunk.case.id)
    raise typer.Exit(1)


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _note(shrunk: "Shrunk") -> str:
    result = shrunk.result
    return f"{result.kernel}: {shrunk.first.cause or result.status}, with the formats of {result.formats}"


def _report(smallest: "Replay", shrunk: "Shrunk", seconds: float, stopped: bool) -> Iterator[str]:
    from moeverify.reports.failures import explanation_lines, result_lines
    from moeverify.reports.text import counted
    from moeverify.runner.repro import pytest_command

    result, rate = shrunk.result, shrunk.rate
    yield from explanation_lines(result.explanation) if result.explanation else [""]
    yield from result_lines(result)
    if not shrunk.after:
        yield f"    $ {pytest_command(shrunk.case, smallest.kernel.spec, result.formats)}"
    yield ""
    effort = f"{counted(shrunk.trials, 'trial')} in {seconds:.0f} s"
    if shrunk.is_complete:
        yield f"Shrunk by {effort}."
    else:
        yield f"{'Interrupted' if stopped else 'Out of time'} after {effort}. Shrink the id below to go on."
    if rate and rate.failures < rate.runs:
        yield f"It is flaky: it failed {rate.failures} of {rate.runs} runs, each in a fresh process."
    if shrunk.conditions:
        unfinished = "" if shrunk.conditions_are_complete else " Some fields were not tried."
        yield f"In these trials it fails this way only when {' and '.join(shrunk.conditions)}.{unfinished}"
    elif shrunk.conditions_are_complete:
        yield "In these trials no one field decides whether it fails."


def _on_a_cpu(smallest: "Replay", shrunk: "Shrunk") -> str:
    from moeverify.runner.replay import in_interpreter, interpreter_remark

    result = in_interpreter(smallest)
    if remark := interpreter_remark(result, shrunk.result.arch):
        return f"{remark} {result.message}".strip()
    return f"It fails on a CPU too, as {result.status}:\n    $ {result.repro}"
