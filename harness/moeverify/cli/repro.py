"""moeverify repro"""

from typing import TYPE_CHECKING, Annotated

import typer

from moeverify.cli import options
from moeverify.errors import UsageError, unknown
from moeverify.outcome import Status

if TYPE_CHECKING:
    from moeverify.records.result import Result

# `git bisect run` skips a commit that ends with this.
NO_VERDICT = 125


def repro(
    subject: options.Subject,
    kernel: options.Kernel = None,
    after: options.After = None,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    calibration: options.Calibration = None,
    interpret: options.Interpret = False,
    simulate: options.Simulate = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Run in the foreground, and debug the first failure.")] = False,
    only: Annotated[
        str | None,
        typer.Option(
            "--only", metavar="STATUS", help="Exit with 125 unless the failure has this status, such as mismatch."
        ),
    ] = None,
) -> None:
    """Check one case, with the same bytes, poison and calls as in a run, and explain its failure.

    Exit status: 0 if it passed, 1 if it failed, 125 if there is no verdict.
    """
    from moeverify.child.target import Conditions
    from moeverify.reports.failures import detail_lines
    from moeverify.runner.replay import bundle_named, interpreter_remark, judged_capture, replaying

    if only not in (None, *(failures := [status.value for status in Status if status.is_failure])):
        raise unknown("status for --only", str(only), failures)
    conditions = Conditions(arch, timeout, calibration=calibration, interpret=interpret, simulate=simulate)
    bundle = bundle_named(subject)
    if bundle and bundle.manifest.capture and kernel is None:
        if pdb:
            raise UsageError("--pdb needs the kernel to call; name it with --kernel")
        result = judged_capture(bundle, conditions)
    else:
        with replaying(bundle or subject, kernel, after or (), conditions, in_foreground=pdb) as replay:
            result = replay.result()
    found_on = bundle.manifest.arch if bundle and bundle.manifest.evidence == "device" else None
    print("\n".join([*detail_lines(result), *filter(None, [interpreter_remark(result, found_on)])]))
    raise typer.Exit(_exit_status(result, only))


def _exit_status(result: "Result", only: str | None) -> int:
    if result.status is Status.PASSED:
        return 0
    return 1 if result.status.is_failure and only in (None, result.status) else NO_VERDICT
