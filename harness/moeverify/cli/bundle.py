"""moeverify bundle"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moeverify.cli import options
from moeverify.errors import UsageError

if TYPE_CHECKING:
    from moeverify.records.result import Result
    from moeverify.runner.replay import Replay

# For the script to start Python and import torch.
_START_SECONDS = 30


def bundle(
    subject: options.Subject,
    kernel: options.Kernel = None,
    out: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="By default OP-HASH.zip.")] = None,
    tensors: Annotated[
        bool | None, typer.Option("--tensors/--no-tensors", help="By default they are included up to 64 MiB.")
    ] = None,
    after: options.After = None,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    calibration: options.Calibration = None,
    interpret: options.Interpret = False,
    simulate: options.Simulate = False,
) -> None:
    """Check one case, and pack it with a standalone script for a bug report.

    Exit status: 1 if the case failed, 0 if it passed, 2 if there is no verdict and so no bundle.
    """
    from moeverify.cases.case import stable_hash
    from moeverify.child.target import Conditions
    from moeverify.outcome import Status
    from moeverify.reports.failures import result_lines
    from moeverify.runner.replay import bundle_named, replaying

    if out:
        check_is_new(out)
    conditions = Conditions(arch, timeout, calibration=calibration, interpret=interpret, simulate=simulate)
    with replaying(bundle_named(subject) or subject, kernel, after or (), conditions) as replay:
        path = out or Path(f"{replay.case.op}-{stable_hash(replay.case.id, replay.kernel.spec):08x}.zip")
        check_is_new(path)
        result = replay.result()
        print("\n".join(result_lines(result, with_command=False)))
        if result.status is not Status.PASSED and not result.status.is_failure:
            raise typer.Exit(2)
        write_and_try(path, replay, result, tensors)
    raise typer.Exit(int(result.status.is_failure))


def check_is_new(path: Path) -> None:
    if path.exists():
        raise UsageError(f"{path} exists already, and a bundle never overwrites anything; give another path")


def write_and_try(path: Path, replay: "Replay", result: "Result", tensors: bool | None) -> None:
    from moeverify.bundles.packing import is_small, pack, script_fails
    from moeverify.outcome import Status
    from moeverify.reports.text import printable
    from moeverify.runner.checker import DEFAULT_SECONDS

    if replay.kernel.load_failure:
        raise UsageError("there is no bundle, because the kernel's arguments are not known until it loads")
    if replay.capture and tensors is False:
        raise UsageError("captured tensors cannot be drawn again, so they cannot be left out")
    with_tensors = tensors or (tensors is None and (is_small(replay.case) or bool(replay.capture)))
    pack(path, replay, result, with_tensors)
    size = f"{path.stat().st_size / 1024:,.0f} KiB, {'with' if with_tensors else 'without'} the tensors"
    print(printable(f"Bundle: {path} ({size}). It does not hold the kernel."), flush=True)
    seconds = _START_SECONDS + (replay.conditions.timeout or DEFAULT_SECONDS) + 3 * result.seconds
    fails = script_fails(path, replay.checker.target.is_on_cpu, seconds, result.status is Status.TIMEOUT)
    if fails == result.status.is_failure:
        print(f"Its reproduce.py {'fails' if fails else 'passes'} here too.")
    else:
        print("Its reproduce.py makes fewer checks, and does not agree here. Use `moeverify repro` on the bundle.")
